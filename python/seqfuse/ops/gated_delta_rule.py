"""The gated delta rule, chunked and recurrent. The library checks the arrays."""

from typing import Any, Literal

from seqfuse import _native
from seqfuse.frameworks import Array, Arrays, Framework, Operator, framework_of
from seqfuse.ops._states import empty_checkpoints, empty_state

IDENTITY, SIGMOID, DOUBLE_SIGMOID = 0, 1, 2  # sf_beta_activation

BetaActivation = Literal["sigmoid", "double_sigmoid"] | None

# q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens. From g on, each may be None.
Inputs = tuple[Array, ...]

# has_scale, scale, normalize_qk, beta_activation, state_v_first.
Options = tuple[bool, float | None, bool, int, bool]


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array = None,
    beta: Array = None,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    A_log: Array = None,
    dt_bias: Array = None,
    beta_activation: BetaActivation = None,
    initial_state: Array = None,
    return_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array = None,
) -> Any:
    """Token by token, with a state S for each value head: S = exp(g) S, S += k (beta (v - S'k))', out = scale S'q.

    It is stable while g <= 0 and beta |k|^2 lies in [0, 2].

    Args:
        q, k: (batch, length, heads, key_size) in float32, float16 or bfloat16.
        v: (batch, length, value_heads, value_size) in that dtype. Each key head serves consecutive value heads.
        g, beta: (batch, length, value_heads) in any of those dtypes. By default 0 and 1.
        scale: by default 1 / sqrt(key_size).
        normalize_qk: q and k each become x / sqrt(sum(x^2) + 1e-6) first.
        A_log, dt_bias: (value_heads). With A_log, g becomes -exp(A_log) softplus(g + dt_bias) first.
        beta_activation: beta becomes sigmoid(beta) first, or twice that.
        initial_state: float32 (sequences, value_heads, key_size, value_size); zeros by default.
        return_final_state: also return S after the last token. Both states are differentiable.
        state_v_first: the states' last two axes are value_size, key_size.
        cu_seqlens: int32 or int64 (sequences + 1), the boundaries of sequences packed into a batch of 1. Tokens past
            the last boundary give zeros. Without it, each batch item is a sequence.

    Returns:
        A row-major array with v's shape and dtype; with return_final_state, (that array, the final state).
    """
    options = options_for(scale, normalize_qk, beta_activation, state_v_first)
    framework = framework_of(q, "q")
    inputs = framework.autocast(q, k, v) + (g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    results = framework.run(GatedDeltaRule, inputs, options + (return_final_state,))
    return results if return_final_state else results[0]


def gated_delta_rule_step(
    q: Array,
    k: Array,
    v: Array,
    g: Array = None,
    beta: Array = None,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    A_log: Array = None,
    dt_bias: Array = None,
    beta_activation: BetaActivation = None,
    initial_state: Array = None,
    return_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array = None,
    gk: Array = None,
    gv: Array = None,
    in_place: bool = False,
    state_indices: Array = None,
) -> Any:
    """gated_delta_rule for decoding a few tokens: it reads and writes each state once, and has no gradient.

    Args:
        gk, gv: (batch, length, value_heads, key_size or value_size), further log decays of the rows or columns of S.
        in_place: initial_state becomes the final state.
        state_indices: int32 or int64 (sequences), with in_place: each sequence's slot along axis 0 of the state, none
            of them twice. A sequence with a negative one gives zeros and changes no state.
    """
    options = options_for(scale, normalize_qk, beta_activation, state_v_first)
    framework = framework_of(q, "q")
    if in_place:
        framework.will_write(initial_state, "initial_state")
    elif state_indices is not None:
        raise ValueError("in_place: got False, expected True when state_indices is given")
    inputs = framework.autocast(q, k, v) + (g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    out, final_state = recurrent(framework, inputs, (state_indices, gk, gv), options, return_final_state, in_place)
    return (out, initial_state if in_place else final_state) if return_final_state else out


def options_for(scale: float | None, normalize_qk: bool, beta_activation: object, state_v_first: bool) -> Options:
    if beta_activation is None:
        activation = IDENTITY
    elif beta_activation == "sigmoid":
        activation = SIGMOID
    elif beta_activation == "double_sigmoid":
        activation = DOUBLE_SIGMOID
    else:
        raise ValueError(f'beta_activation: got {beta_activation!r}, expected None, "sigmoid" or "double_sigmoid"')
    return scale is not None, scale, normalize_qk, activation, state_v_first


def chunked(framework: Framework, inputs: Inputs, options: Options, with_final_state: bool) -> Any:
    """gated_delta_rule without autocast. Returns (out, the final state or None)."""
    return framework.run(GatedDeltaRule, inputs, options + (with_final_state,))


def recurrent(
    framework: Framework, inputs: Inputs, extras: Inputs, options: Options, with_final_state: bool, in_place: bool
) -> Any:
    """gated_delta_rule_step without autocast. Extras are state_indices, gk, gv. Returns (out, new state or None)."""
    if in_place:
        return framework.run(_Step, inputs[:7] + (None, inputs[8]) + extras + (inputs[7],), options + (False,))
    return framework.run(_Step, inputs + extras + (None,), options + (with_final_state,))


def _empty_results(framework: Framework, arrays: Arrays, options: Any) -> tuple[Array, Array]:
    q, v = arrays[0], arrays[2]
    if type(v) is not type(q):
        framework.check(v, "v")
    out = framework.empty(q, v.shape)
    return out, empty_state(framework, out, q, arrays[8], options[4]) if options[5] else None


class GatedDeltaRule(Operator):
    name = "gated_delta_rule"
    arrays = (
        "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? beta, Tensor? A_log, Tensor? dt_bias, "
        "Tensor? initial_state, Tensor? cu_seqlens"
    )
    options = (
        "bool has_scale, float? scale, bool normalize_qk, int beta_activation, bool state_v_first, "
        "bool with_final_state"
    )
    outputs = 2
    kept = 1

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: Any, training: bool) -> Arrays:
        results = _empty_results(framework, arrays, options)
        checkpoints = _native.delta_rule_forward(framework, arrays, results, training, options[:5])
        if not training:
            return results
        return *results, empty_checkpoints(framework, results[0], arrays[0]) if framework.shapes_only else checkpoints

    @staticmethod
    def backward(framework: Framework, saved: Arrays, gradients: Arrays, options: Any, wanted: Any) -> Arrays:
        q, k, v, g, beta, A_log, dt_bias, initial_state, _, _ = saved
        dout, dfinal_state = gradients
        rows, allocate = framework.empty_rows_like, framework.empty_like
        results = (
            rows(q),
            rows(k),
            rows(v),
            None if g is None else allocate(g),
            None if beta is None else allocate(beta),
            None if A_log is None else allocate(A_log),
            None if dt_bias is None else allocate(dt_bias),
            framework.empty(initial_state, initial_state.shape) if wanted[7] else None,
        )
        dout = rows(v).zero_() if dout is None else dout
        _native.delta_rule_backward(framework, saved, dout, dfinal_state, results, options[:5])
        return results


class _Step(Operator):
    name = "gated_delta_rule_step"
    # `state` is the initial state and the final one, for an update in place.
    arrays = GatedDeltaRule.arrays + ", Tensor? state_indices, Tensor? gk, Tensor? gv, Tensor(a!)? state"
    options = GatedDeltaRule.options
    outputs = 2
    no_gradient = "gated_delta_rule_step has no gradient; gated_delta_rule with an initial_state has"

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: Any, training: bool) -> Arrays:
        results = out, final_state = _empty_results(framework, arrays, options)
        initial_state, cu_seqlens, state_indices, gk, gv, state = arrays[7:]
        if state is not None:
            initial_state = final_state = state
        others = (initial_state, cu_seqlens, out, final_state, state_indices, gk, gv)
        _native.delta_rule_step(framework, arrays[:7], others, options[:5])
        return results
