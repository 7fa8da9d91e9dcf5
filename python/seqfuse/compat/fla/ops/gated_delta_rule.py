"""The gated delta rule under fla's names.

transformers passes only the keywords that a signature spells out, so those that the original reads from **kwargs are
named here. As in the original, any other keyword is accepted: layers hand theirs on whole.
"""

from typing import Any

from torch import Tensor

from seqfuse.compat._dtypes import in_one_dtype, widened
from seqfuse.compat._options import not_built
from seqfuse.frameworks import framework_of
from seqfuse.nn._checks import expect_size
from seqfuse.ops import gated_delta_rule as ops


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns (out, the final state or None). cu_seqlens_cpu and chunk_indices follow from cu_seqlens and are not
    read, and chunk_size changes nothing."""
    if cp_context is not None:
        raise not_built("cp_context", cp_context, None)
    expect_size("chunk_size", chunk_size)
    framework = framework_of(q, "q")
    options = _options(
        scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, kwargs
    )
    inputs = _inputs(q, k, v, g, beta, use_gate_in_kernel, A_log, dt_bias, initial_state, cu_seqlens)
    out, state = ops.chunked(framework, inputs, options, output_final_state)
    return out if inputs[2] is v else out.to(v.dtype), state


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns (out, a new final state or None). It has no gradient."""
    framework = framework_of(q, "q")
    options = _options(
        scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, kwargs
    )
    inputs = _inputs(q, k, v, g, beta, use_gate_in_kernel, A_log, dt_bias, initial_state, cu_seqlens)
    out, state = ops.recurrent(framework, inputs, (None, gk, gv), options, output_final_state, False)
    return out if inputs[2] is v else out.to(v.dtype), state


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule


def _options(
    scale: float | None, l2_norm: bool, sigmoid: bool, doubled: bool, v_first: bool, others: dict[str, Any]
) -> ops.Options:
    """Two keywords of earlier releases change what the tensors mean, so they cannot be passed over."""
    if others:
        if others.get("head_first"):
            raise not_built("head_first", others["head_first"], False)
        v_first = v_first or bool(others.get("transpose_state_layout"))
    if doubled and not sigmoid:
        raise ValueError("allow_neg_eigval: got True, expected False unless use_beta_sigmoid_in_kernel is set")
    return ops.options_for(scale, l2_norm, "double_sigmoid" if doubled else "sigmoid" if sigmoid else None, v_first)


def _inputs(
    q: Any, k: Any, v: Any, g: Any, beta: Any, use_gate: bool, A_log: Any, dt_bias: Any, state: Any, cu_seqlens: Any
) -> ops.Inputs:
    if not use_gate:
        A_log = dt_bias = None
    elif A_log is None:
        raise ValueError("A_log: got None, expected a tensor when use_gate_in_kernel is set")
    return *in_one_dtype(q, k, v), g, beta, A_log, dt_bias, state if state is None else widened(state), cu_seqlens
