"""Recognises the unfused forms in a run of steps that no projection or norm interrupts."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from seqfuse._tracing.events import Shape
from seqfuse._tracing.roles import Action
from seqfuse._tracing.steps import Step

# Steps are searched as a string of their actions' letters. Views are left out of it.
_ATTENTION = re.compile(r"M[^M?S]{0,12}(S|e[^M?S]{0,2}s)[^M?S]{0,8}(?=M)")
_ATTENTION_UNSEEN = re.compile(r"M[^M?S]{0,6}S[^M?S]{0,4}M")  # with no shapes to confirm it
_LOOP = re.compile(r"(.{1,48}?)\1{3,}")
_SEGMENT_SUM = re.compile(r"kc.{0,4}ke")  # the log of SSD's decay between each two tokens of a chunk
_UNBIND_REACH = 64  # how far before a loop its tokens may have been split apart
_LEAST_ROUNDS_UNSEEN = 8
_LEAST_ROUNDS_OF_KERNELS = 16


class Match(NamedTuple):
    op: str
    form: str
    steps: Sequence[Step]
    anchor: Step  # the most telling of them
    shapes: dict[str, Shape]
    calls: int = 1
    rounds: int = 0  # of a loop


def find_unfused(steps: Sequence[Step]) -> Iterator[Match]:
    run = _Run(steps)
    done = 0
    for begin, end, match in _attentions(run):
        yield from _recurrences(run.part(done, begin))
        yield match
        done = end
    yield from _recurrences(run.part(done, len(run.work)))


class _Run:
    """Steps, and the string of those that are not views. Positions are in the string."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.places = [index for index, step in enumerate(steps) if step.action not in (Action.VIEW, Action.PICK)]
        self.work = [steps[index] for index in self.places]
        self.text = "".join(step.action.value for step in self.work)

    def between(self, begin: int, end: int) -> Sequence[Step]:
        """With the views that lead up to the first."""
        return self.steps[self.places[begin - 1] + 1 if begin else 0 : self.places[end - 1] + 1] if begin < end else ()

    def part(self, begin: int, end: int) -> "_Run":
        return self if (begin, end) == (0, len(self.work)) else _Run(self.between(begin, end))


def _attentions(run: _Run) -> Iterator[tuple[int, int, Match]]:
    position = 0
    while (position := run.text.find("M", position)) >= 0:
        if found := _attention_at(run, position):
            end, anchor, scores = found
            steps = run.steps[run.places[position] : run.places[end - 1] + 1]
            shapes = dict(zip(("q", "scores"), (*_operands(run.work[position])[:1], scores), strict=False))
            yield position, end, Match("attention", "matmul_softmax_matmul", steps, anchor, shapes if scores else {})
            position = end
        else:
            position += 1


def _attention_at(run: _Run, position: int) -> tuple[int, Step, Shape] | None:
    """If the matrix product at `position` makes attention's scores: the site's end, its softmax, the scores' shape."""
    first = run.work[position]
    if not first.inputs.shapes:
        found = _ATTENTION_UNSEEN.match(run.text, position)
        return found and (found.end(), run.work[run.text.index("S", position)], ())
    if found := _ATTENTION.match(run.text, position):
        softmax, last = run.work[found.start(1)], run.work[found.end()]
        for scores in softmax.inputs.shapes:
            if _makes(first, scores) and _consumes(last, scores):
                return found.end() + 1, softmax, scores
    elif first.context.compiled and run.text.startswith("MM", position):
        # On a CPU, a profile does not show the kernels that torch.compile generates, and so not the softmax.
        shapes = (*_operands(first), *_operands(run.work[position + 1]))
        if [len(shape) for shape in shapes] == [3] * 4 and shapes[2] == (*shapes[0][:2], shapes[1][2]):
            return position + 2, first, shapes[2]
    return None


def _operands(product: Step) -> tuple[Shape, ...]:
    """baddbmm's addend comes first, and a result that is given comes last."""
    return product.inputs.shapes[1:3] if "baddbmm" in product.name.lower() else product.inputs.shapes[:2]


def _makes(product: Step, scores: Shape) -> bool:
    """The softmax may have one more column than the product, for a sink."""
    sizes = {size for shape in _operands(product) for size in shape}
    return len(scores) >= 2 and bool({scores[-1], scores[-1] - 1} & sizes)


def _consumes(product: Step, scores: Shape) -> bool:
    rows = math.prod(scores[:-1])
    return any(math.prod(shape) in (rows * scores[-1], rows * (scores[-1] - 1)) for shape in _operands(product))


def _recurrences(whole: _Run) -> Iterator[Match]:
    """A recurrence is all the steps around its core, up to a nonlinearity that no fused scan would take in."""
    for piece in re.finditer(r"[^aS?]{4,}", whole.text):
        run = whole.part(*piece.span())
        loops = [loop for found in _LOOP.finditer(run.text) if (loop := _loop(run, found))]
        if match := _chunked(run, loops):
            yield match
        elif loops:
            yield loops[0]._replace(steps=run.steps, calls=len(loops))
        elif match := _single_step(run):
            yield match


def _chunked(run: _Run, loops: list[Match]) -> Match | None:
    text = run.text
    if sums := list(_SEGMENT_SUM.finditer(text)):
        op, anchor, calls = "ssd", run.work[sums[0].end() - 1], (len(sums) + 1) // 2
    elif "T" in text and all(letter in text for letter in "ceM"):
        op, anchor, calls = "delta_rule", run.work[text.index("T")], (text.count("T") + 1) // 2
    elif loops and all(letter in text for letter in "ckeM"):  # the triangular system is solved row by row
        op, anchor, calls = "delta_rule", run.work[text.index("k")], 1
    else:
        return None
    shapes = anchor.inputs.shapes[:1]
    if shapes and not (len(shapes[0]) >= 3 and shapes[0][-1] == shapes[0][-2]):
        return None
    return Match(op, "chunked", run.steps, anchor, dict(zip(("chunks",), shapes, strict=False)), calls)


def _loop(run: _Run, found: re.Match[str]) -> Match | None:
    """Repeated steps are a scan if they multiply and add a state, and walk along an axis as long as the loop."""
    body, rounds = found[1], len(found[0]) // len(found[1])
    reads_out = "M" in body or "s" in body
    if not ("f" in body or ("*" in body and "+" in body)) or not (reads_out or "e" in run.text):
        return None
    second = found.start() + len(body)
    updates = [step for step in run.work[second : second + len(body)] if step.action in (Action.ADD, Action.FMA)]
    update = max(updates, key=lambda step: [math.prod(shape) for shape in step.inputs.shapes[:1]])
    if update.is_kernel:
        walks = rounds >= _LEAST_ROUNDS_OF_KERNELS and reads_out and "o" not in body
    else:
        before = run.between(max(found.start() - _UNBIND_REACH, 0), found.start() + 1)
        picks = [step for step in before if step.name.lower() == "aten::unbind"]
        picks += [step for step in run.between(second, second + len(body)) if step.action is Action.PICK]
        lengths = {size for step in picks for shape in step.inputs.shapes for size in shape}
        if update.inputs.shapes:
            walks = any(size >= 4 and (0 <= size - rounds <= 2 or rounds % size == 0) for size in lengths)
        else:
            walks = bool(picks) and rounds >= _LEAST_ROUNDS_UNSEEN
    if not walks:
        return None
    op = "delta_rule" if "-" in body and reads_out else "selective_scan"
    return Match(op, "loop", (), update, dict(zip(("state",), update.inputs.shapes, strict=False)), rounds=rounds)


def _single_step(run: _Run) -> Match | None:
    """A decay, an outer product that is added to a state of its shape, and a read-out."""
    if "e" not in run.text:
        return None
    outer_products = set()
    for position, step in enumerate(run.work):
        shapes = step.inputs.shapes[:2]
        if len(shapes) < 2 or not len(shapes[0]) == len(shapes[1]) >= 3:
            continue
        if step.action in (Action.MUL, Action.MATMUL):
            rows, columns = sorted(shapes, key=lambda shape: shape[-1])
            if rows[-1] == 1 and columns[-1] > 1 and rows[-2] > 1:
                outer_products.add((*map(max, rows[:-1], columns[:-1]), columns[-1]))
        elif step.action is Action.ADD and shapes[0] == shapes[1] and shapes[0] in outer_products:
            before, after = run.text[:position], run.text[position:]
            if "e" in before and ("M" in after or "s" in after):
                op = "delta_rule" if "-" in before else "selective_scan"
                return Match(op, "step", run.steps, step, {"state": shapes[0]})
    return None
