"""What bounds the forms' memory: they work on a span of tokens at a time, in both passes."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from seqfuse._forms import checks

Fields: TypeAlias = SimpleNamespace  # a C argument struct, with None for what is left out
Form: TypeAlias = Callable[[Fields], None]
Tensors: TypeAlias = Sequence[Any]  # any of which may be None

ELEMENTS = 1 << 22  # about the size of a span's largest temporary


def span_for(per_token: int, multiple: int = 1) -> int:
    """The tokens in a span, if each adds this many elements to its largest temporary."""
    return max(ELEMENTS // max(per_token, 1) // multiple, 1) * multiple


def cut(begin: int, end: int, span: int) -> list[slice]:
    return [slice(first, min(first + span, end)) for first in range(begin, end, span)]


def widened(tensor: Any) -> Any:
    """float32 in place of 16 bits. None, indices and complex numbers pass."""
    return tensor.float() if tensor is not None and tensor.is_floating_point() else tensor


def viewed(view: Callable[[Tensor], Tensor], *tensors: Any) -> list[Any]:
    return [None if each is None else view(each) for each in tensors]


def write(targets: Tensors, values: Tensors) -> None:
    """A value of None stands for zeros, and a target of None takes nothing."""
    for target, value in zip(targets, values, strict=True):
        if target is not None:
            target.zero_() if value is None else target.copy_(value)


def added(totals: Tensors, terms: Tensors) -> list[Any]:
    return [b if a is None else a if b is None else a + b for a, b in zip(totals, terms, strict=True)]


def differentiate(function: Callable[..., Tensors], inputs: Tensors, upstream: Tensors) -> tuple[Tensors, Tensors]:
    """Returns function(*inputs), and each input's gradient or None. The graph lives only as long as this call."""
    # Inside one of torch.ops.seqfuse autograd's dispatch keys are off, which enable_grad does not undo.
    guard, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with guard(keys.AutogradFunctionality, False), guard(keys.ADInplaceOrView, False), torch.enable_grad():
        leaves = viewed(
            lambda each: each.detach().requires_grad_(each.is_floating_point() or each.is_complex()), *inputs
        )
        live = [each is not None and each.requires_grad for each in leaves]
        outputs = function(*leaves)
        wanted = list(itertools.compress(leaves, live))
        found = iter(torch.autograd.grad(outputs, wanted, upstream, allow_unused=True))
    return [each.detach() for each in outputs], [next(found) if each else None for each in live]


@dataclasses.dataclass
class Recurrence:
    """Runs out, state = step(state, *a span of each of the tokens, *weights) along axis 1 of the tokens, in float32.

    The backward pass keeps only the state before each span, and has autograd differentiate one span at a time.
    """

    step: Callable[..., Tensors]
    tokens: Tensors
    weights: Tensors
    initial: Tensor  # (sequences, ...)
    cu_seqlens: Tensor | None
    span: int
    reverse: bool = False  # the spans go from last to first; the order within one is the step's business

    def __post_init__(self) -> None:
        length = self.tokens[0].shape[1]
        self.ends = [0, length] if self.cu_seqlens is None else checks.boundaries("cu_seqlens", self.cu_seqlens, length)
        self.weights = viewed(widened, *self.weights)

    def forward(self, out: Tensor, final: Tensor | None) -> None:
        out[:, self.ends[-1] :].zero_()
        for sequences, spans in self._runs():
            state = widened(self.initial[sequences])
            for span in spans:
                result, state = self.step(state, *self._inputs(span))
                out[:, span] = result
            if final is not None:
                final[sequences] = state

    def backward(
        self,
        dout: Tensor,
        dfinal: Tensor | None,
        dtokens: Tensors,
        dweights: Tensors,
        dinitial: Tensor | None,
        out: Tensor | None = None,
    ) -> None:
        """`out`, if it is given, gets the forward result again."""
        targets, count = (out, *dtokens), len(dtokens)
        write(viewed(lambda each: each[:, self.ends[-1] :], *targets), [None] * len(targets))
        totals: Tensors = [None] * len(dweights)
        for sequences, spans in self._runs():
            states = [widened(self.initial[sequences])]
            for span in spans[:-1]:
                states.append(self.step(states[-1], *self._inputs(span))[1].clone())  # a view would hold its span
            dstate = torch.zeros_like(states[0]) if dfinal is None else widened(dfinal[sequences])
            for span in reversed(spans):
                inputs, upstream = (states.pop(), *self._inputs(span)), (widened(dout[:, span]), dstate)
                (result, _), (dstate, *found) = differentiate(self.step, inputs, upstream)
                write([None if each is None else each[:, span] for each in targets], (result, *found[:count]))
                totals = added(totals, found[count:])
            if dinitial is not None:
                dinitial[sequences] = dstate
        write(dweights, totals)

    def _runs(self) -> Iterator[tuple[slice, list[slice]]]:
        """The sequences that go together, which are a whole batch or one of a pack, and their spans."""
        for index, (begin, end) in enumerate(itertools.pairwise(self.ends)):
            spans = cut(begin, end, self.span) if self.tokens[0].numel() else []
            yield (
                slice(None) if self.cu_seqlens is None else slice(index, index + 1),
                spans[:: -1 if self.reverse else 1],
            )

    def _inputs(self, span: slice) -> Tensors:
        return *(None if each is None else widened(each[:, span]) for each in self.tokens), *self.weights


def zero_states(like: Tensor, batch: int, cu_seqlens: Tensor | None, *shape: int) -> Tensor:
    """Float32, or complex if `like` is. It takes no memory."""
    zero = like.new_zeros((), dtype=like.dtype if like.is_complex() else torch.float32)
    return zero.expand(batch if cu_seqlens is None else len(cu_seqlens) - 1, *shape)


class Slots:
    """The rows of a state that a decode step moves on. With a negative index a sequence is padding."""

    def __init__(self, state: Tensor, indices: Tensor | None) -> None:
        self.state, self.indices = state, indices
        self.rows = [] if indices is None else checks.slots("state_indices", indices, len(state))
        self.padding = [sequence for sequence, row in enumerate(self.rows) if row < 0]

    def read(self) -> Tensor:
        return self.state if self.indices is None else self.state[self.indices.long().clamp(min=0)]

    def write(self, states: Tensor) -> None:
        if self.indices is None:
            self.state.copy_(states)
        elif live := [sequence for sequence, row in enumerate(self.rows) if row >= 0]:
            self.state[self.indices.long()[live]] = states[live].to(self.state.dtype)

    def clear_padding(self, out: Tensor, ends: Sequence[int] | None = None) -> None:
        """`ends` are the boundaries of packed sequences."""
        for sequence in self.padding:
            (out[sequence] if ends is None else out[:, ends[sequence] : ends[sequence + 1]]).zero_()
