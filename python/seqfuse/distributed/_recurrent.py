"""The convolution and the recurrences on this rank's run of a sequence. Runs are in rank order, of any lengths.

Arguments are those of the single-process operators, less packing. initial_state is that of the whole sequence, and
only the first rank's counts. The final state is the one after this rank's run, so the last rank's is the sequence's.
"""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.distributed._chain import Chained, Recurrence
from seqfuse.distributed._ranks import Group, Ranks, outside_graphs, pass_on
from seqfuse.frameworks import Arrays, Framework, Operator
from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.nn._checks import expect_state
from seqfuse.ops import causal_conv1d as conv_ops
from seqfuse.ops import gated_delta_rule as delta_ops
from seqfuse.ops import selective_scan as scan_ops
from seqfuse.ops import ssd as ssd_ops


@outside_graphs
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    group: Group = None,
) -> Any:
    """seqfuse.causal_conv1d. Each rank gets the last width - 1 tokens of the one before it, so needs as many itself."""
    ranks = Ranks.of(group)
    FRAMEWORK.check(x, "x")
    FRAMEWORK.check(weight, "weight")
    if weight.ndim != 2 or weight.shape[1] < 2:
        raise ValueError(f"weight: got shape {tuple(weight.shape)}, expected (channels, width), with a width of 2 to 8")
    reach = weight.shape[1] - 1
    if x.ndim != 3 or x.shape[2] < reach:
        raise ValueError(f"x: got shape {tuple(x.shape)}, expected (batch, channels, at least {reach} tokens)")
    x, initial_state = FRAMEWORK.autocast(x, initial_state)
    if initial_state is not None:
        expect_state("initial_state", initial_state, (*x.shape[:2], reach), x.device, (x.dtype,))
    (state,) = FRAMEWORK.run(_Halo, (x[..., -reach:], initial_state), (ranks,))
    return conv_ops.causal_conv1d(
        x, weight, bias, activation=activation, initial_state=state, return_final_state=return_final_state
    )


@outside_graphs
def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    reverse: bool = False,
    group: Group = None,
) -> Any:
    """seqfuse.selective_scan. With reverse, the state starts on the last rank and ends on the first."""
    ranks = Ranks.of(group)
    FRAMEWORK.check(u, "u")
    u, delta, B, C, z = scan_ops.autocast(FRAMEWORK, u, delta, B, C, z)

    def transition() -> Tensor:
        return torch.exp(A * _steps(delta.mT, delta_bias, delta_softplus).sum(1)[..., None])

    arrays = (u, delta, A, B, C, D, z, delta_bias, initial_state, None)
    recurrence = _diagonal(scan_ops.SelectiveScan, (delta_softplus, reverse, True), transition)
    return _run(ranks.reversed() if reverse else ranks, recurrence, arrays, return_final_state)


@outside_graphs
def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    group: Group = None,
) -> Any:
    """seqfuse.ssd."""
    ranks = Ranks.of(group)
    FRAMEWORK.check(x, "x")
    x, B, C, z = FRAMEWORK.autocast(x, B, C, z)

    def transition() -> Tensor:
        steps = _steps(dt, dt_bias, dt_softplus)
        return torch.exp(A * (steps if dt_limit is None else steps.clamp(*dt_limit)).sum(1))[..., None, None]

    arrays = (x, dt, A, B, C, D, z, dt_bias, initial_state, None, None)
    recurrence = _diagonal(ssd_ops.Ssd, (*ssd_ops.options_for(dt_softplus, dt_limit), True), transition)
    return _run(ranks, recurrence, arrays, return_final_state)


@outside_graphs
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_activation: delta_ops.BetaActivation = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    state_v_first: bool = False,
    group: Group = None,
) -> Any:
    """seqfuse.gated_delta_rule."""
    ranks = Ranks.of(group)
    FRAMEWORK.check(q, "q")
    q, k, v = FRAMEWORK.autocast(q, k, v)
    options = (*delta_ops.options_for(scale, normalize_qk, beta_activation, state_v_first), True)
    gates = g, beta, A_log, dt_bias

    def transition() -> Any:
        """What the run makes of an identity matrix when it writes only zeros."""
        (batch, length, heads, _), size = v.shape, k.shape[3]
        identity = torch.eye(size, dtype=torch.float32, device=v.device).repeat(batch, heads, 1, 1)
        arrays = (q, k, v.new_zeros(batch, length, heads, size), *gates, identity, None)
        return delta_ops.GatedDeltaRule.forward(FRAMEWORK, arrays, options, False)[1]

    def product(later: Tensor, earlier: Tensor) -> Tensor:
        return earlier @ later if state_v_first else later @ earlier

    recurrence = Recurrence(delta_ops.GatedDeltaRule, options, 7, transition, product, torch.adjoint)
    return _run(ranks, recurrence, (q, k, v, *gates, initial_state, None), return_final_state)


def _steps(delta: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    """The step sizes in float32, from (batch, length, channels or heads)."""
    steps = delta.float() if bias is None else delta + bias.float()
    return functional.softplus(steps) if softplus else steps


def _diagonal(operator: type[Operator], options: tuple[Any, ...], transition: Any) -> Recurrence:
    return Recurrence(operator, options, 8, transition, torch.mul, torch.conj_physical)


def _run(ranks: Ranks, recurrence: Recurrence, arrays: Arrays, with_final_state: bool) -> Any:
    results = FRAMEWORK.run(Chained, arrays, (ranks, recurrence))
    return results if with_final_state else results[0]


class _Halo(Operator):
    """From a rank's last tokens and the sequence's initial state, the state before this rank's first token."""

    name = "causal_conv1d"

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: tuple[Ranks], training: bool) -> Arrays:
        latest, initial_state = arrays
        received = pass_on(options[0], [latest])
        return (*received,) or (torch.zeros_like(latest) if initial_state is None else initial_state.clone(),)

    @classmethod
    def saved(cls, arrays: Arrays, results: Arrays) -> Arrays:
        return ()

    @staticmethod
    def backward(framework: Framework, saved: Arrays, gradients: Arrays, options: tuple[Ranks], wanted: Any) -> Arrays:
        (ranks,), (dstate,) = options, gradients
        (dlatest,) = pass_on(ranks.reversed(), [dstate]) or [torch.zeros_like(dstate)]
        return dlatest, None if not wanted[1] else dstate if ranks.is_first else torch.zeros_like(dstate)
