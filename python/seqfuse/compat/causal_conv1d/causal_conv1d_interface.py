"""causal-conv1d's functions. Argument names and order are that package's."""

from typing import Any, Literal

from seqfuse.frameworks import Array, framework_of
from seqfuse.ops import causal_conv1d as ops


def causal_conv1d_fn(
    x: Array,
    weight: Array,
    bias: Array = None,
    seq_idx: Array = None,
    initial_states: Array = None,
    return_final_states: bool = False,
    final_states_out: Array = None,
    activation: str | None = None,
) -> Any:
    """Returns out, in x's dtype even under autocast, or with return_final_states (out, final_states)."""
    # Callers written for releases 1.0 and 1.1 pass the activation fourth and fifth.
    if isinstance(seq_idx, str):
        activation, seq_idx = seq_idx, None
    elif isinstance(initial_states, str):
        activation, initial_states = initial_states, None
    code = ops.SILU if _activation(activation) else ops.IDENTITY
    inputs = (x, weight, bias, initial_states, None, seq_idx)
    results = ops.causal_conv1d_call(framework_of(x, "x"), inputs, code, return_final_states)
    return (results[0], _deliver(results[1], final_states_out)) if return_final_states else results


def causal_conv1d_update(
    x: Array,
    conv_state: Array,
    weight: Array,
    bias: Array = None,
    activation: str | None = None,
    cache_seqlens: Array = None,
    conv_state_indices: Array = None,
) -> Array:
    """Moves conv_state on in place, and returns the output in x's dtype. The state may have another."""
    mixed = x.dtype != conv_state.dtype
    out = ops.causal_conv1d_update(
        x.to(conv_state.dtype) if mixed else x,
        conv_state,
        weight,
        bias,
        activation=_activation(activation),
        state_indices=conv_state_indices,
        cache_seqlens=cache_seqlens,
    )
    return out.to(x.dtype) if mixed else out


def causal_conv1d_ref(
    x: Array,
    weight: Array,
    bias: Array = None,
    initial_states: Array = None,
    return_final_states: bool = False,
    final_states_out: Array = None,
    activation: str | None = None,
) -> Any:
    """causal_conv1d_fn in plain PyTorch."""
    from seqfuse.reference.causal_conv1d import causal_conv1d as reference

    out, final_states = reference(
        x, weight, bias, activation=_activation(activation), initial_state=initial_states, return_final_state=True
    )
    return (out, _deliver(final_states, final_states_out)) if return_final_states else out


def causal_conv1d_update_ref(
    x: Array,
    conv_state: Array,
    weight: Array,
    bias: Array = None,
    activation: str | None = None,
    cache_seqlens: Array = None,
) -> Array:
    """causal_conv1d_update in plain PyTorch."""
    from seqfuse.reference.causal_conv1d import causal_conv1d_update as reference

    return reference(x, conv_state, weight, bias, activation=_activation(activation), cache_seqlens=cache_seqlens)


def _activation(name: str | None) -> Literal["silu"] | None:
    if name is None:
        return None
    if name == "silu" or name == "swish":
        return "silu"
    raise NotImplementedError(f'activation: got {name!r}, expected None, "silu" or "swish"')


def _deliver(final_states: Array, target: Array) -> Array:
    """Fills the caller's buffer, if there is one. It stays out of the graph, since it may well outlive it."""
    if target is None:
        return final_states
    if target.shape != final_states.shape:
        raise ValueError(f"final_states_out: got shape {tuple(target.shape)}, expected {tuple(final_states.shape)}")
    target.detach().copy_(final_states.detach())
    return final_states if final_states.requires_grad else target
