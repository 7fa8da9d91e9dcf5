"""A linear recurrence over several ranks' runs of tokens, with no rank waiting for another's pass.

A run takes the state h at its start to M h + s at its end, where s is what it leaves of a zero state. All ranks find
their (M, s) at once, a prefix scan over the ranks gives each its h, and each makes its real pass from that. The
backward pass is the mirror image: a run takes the gradient g of its final state to M' g + d, where d is what its own
tokens give. Its second pass then has the state and the gradient that one process would have had, so M needs none.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.distributed._ranks import Ranks, pass_on
from seqfuse.frameworks import Arrays, Framework, Operator


class Recurrence(NamedTuple):
    operator: type[Operator]  # its outputs are (out, the final state), and it keeps its checkpoints
    options: tuple[Any, ...]  # which ask for the final state
    state_index: int  # of the initial state among the arrays
    transition: Callable[[], Tensor]  # M for this rank's run
    product: Callable[[Tensor, Tensor], Tensor]  # of an M and a state, or an earlier M
    adjoint: Callable[[Tensor], Tensor]

    def with_state(self, arrays: Arrays, state: Any) -> Arrays:
        return (*arrays[: self.state_index], state, *arrays[self.state_index + 1 :])

    def carry(self, ranks: Ranks, transition: Tensor | None, state: Tensor) -> Tensor | None:
        """What the earlier ranks' (M, s) leave at this rank's start; None on the first. It takes about log2(ranks)
        rounds, after each of which a rank has summed up twice as many runs. Two ranks need no M."""
        summary = pass_on(ranks, [state] if transition is None else [state, transition])
        distance = 1
        while distance < ranks.size - 1 and not ranks.is_first:
            if earlier := pass_on(ranks, summary, distance, first=1):
                with torch.autocast(state.device.type, enabled=False):
                    summary = [summary[0] + self.product(summary[1], earlier[0]), self.product(summary[1], earlier[1])]
            distance *= 2
        return summary[0].contiguous() if summary else None


class Chained(Operator):
    """The options are (ranks, recurrence). Only the first rank reads its initial state."""

    name = "chained_recurrence"
    outputs = 2
    kept = 3

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: tuple[Ranks, Recurrence], training: bool) -> Arrays:
        ranks, recurrence = options

        def run(state: Tensor | None, training: bool) -> Arrays:
            inputs = recurrence.with_state(arrays, state)
            return recurrence.operator.forward(framework, inputs, recurrence.options, training)

        given = arrays[recurrence.state_index]
        # The other ranks pass theirs as zeros, so that a wrong one raises on all ranks, before anything is sent.
        state = given if ranks.is_first or not isinstance(given, Tensor) else torch.zeros_like(given)
        results = run(state, training and ranks.is_first)
        transition = recurrence.transition() if ranks.size > 2 else None
        carried = recurrence.carry(ranks, transition, results[1])
        if carried is not None:
            del results
            state = carried
            results = run(state, training)
        if not training:
            return results
        return *results, torch.zeros_like(results[1]) if state is None else state, transition

    @staticmethod
    def backward(
        framework: Framework, saved: Arrays, gradients: Arrays, options: tuple[Ranks, Recurrence], wanted: Any
    ) -> Arrays:
        ranks, recurrence = options
        *arrays, checkpoints, state, transition = saved
        (dout, dfinal_state), index = gradients, recurrence.state_index
        inputs = (*recurrence.with_state(tuple(arrays), state), checkpoints)

        def run(dfinal_state: Tensor | None) -> Arrays:
            with_state = recurrence.with_state(wanted, True)
            return recurrence.operator.backward(framework, inputs, (dout, dfinal_state), recurrence.options, with_state)

        results = run(dfinal_state)
        adjoint = None if transition is None else recurrence.adjoint(transition)
        carried = recurrence.carry(ranks.reversed(), adjoint, results[index])
        if carried is not None:
            del results
            results = run(carried if dfinal_state is None else carried + dfinal_state)
        dstate = None if not wanted[index] else results[index] if ranks.is_first else torch.zeros_like(state)
        return recurrence.with_state(results, dstate)
