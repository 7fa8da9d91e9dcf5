"""Why a site ran as it did, and what to do about it."""

import dataclasses
import math
from collections.abc import Sequence

from seqfuse._tracing.events import Shape
from seqfuse._tracing.patterns import Match
from seqfuse._tracing.roles import Action
from seqfuse._tracing.steps import Step

_MOST_HEADS = 96  # few models have more

_SHIMS = "or for a model that looks for {0}, run `seqfuse shims install {0}`"
_FIXES = {
    "attention": "call seqfuse.attention(q, k, v); in transformers, import seqfuse.integrations.transformers and load "
    'the model with attn_implementation="seqfuse"',
    "selective_scan": "call seqfuse.selective_scan, " + _SHIMS.format("mamba-ssm"),
    "ssd": "call seqfuse.ssd, " + _SHIMS.format("mamba-ssm"),
    "delta_rule": "call seqfuse.gated_delta_rule, " + _SHIMS.format("flash-linear-attention"),
}
_STEP_FIXES = {
    "selective_scan": "call seqfuse.selective_state_update, " + _SHIMS.format("mamba-ssm"),
    "delta_rule": "call seqfuse.gated_delta_rule_step, " + _SHIMS.format("flash-linear-attention"),
}
_ASCEND_FIXES = {
    "attention": "call torch_npu.npu_fusion_attention, whose scale is 1 by default and whose mask is True where hidden",
    "delta_rule": "for inference, call torch_npu.npu_chunk_gated_delta_rule or npu_recurrent_gated_delta_rule",
}


@dataclasses.dataclass(frozen=True)
class Hint:
    kind: str  # "copy" or "swapped_axes"
    message: str


def explain_unfused(match: Match, ascend: bool) -> tuple[str, str]:
    """The reason and the fix."""
    if match.form == "matmul_softmax_matmul":
        reason = "a matrix product, a softmax and another product pass every score through memory"
    elif match.form == "loop":
        reason = f"a Python loop makes {match.rounds} rounds of small operators, each passing the state through memory"
    elif match.form == "chunked":
        reason = "the chunked algorithm runs as separate PyTorch operators, each passing its result through memory"
    else:
        reason = "a step of the recurrence runs as separate PyTorch operators, each passing the state through memory"
    if not match.shapes:
        reason += " (judged by names and order alone, as the profile has no shapes)"
    if ascend:
        return reason, _ASCEND_FIXES.get(match.op, "none yet: torch_npu has no fused kernel for this scan")
    return reason, (_STEP_FIXES if match.form == "step" else _FIXES)[match.op]


def explain_sdpa_math(step: Step) -> tuple[str, str]:
    """Why PyTorch's attention chose its math back end, as far as the recorded arguments tell, and the fix."""
    cause, fix = _sdpa_cause(step)
    fallback = "call seqfuse.scaled_dot_product_attention, which takes the same arguments"
    return f"scaled_dot_product_attention chose its math back end, which stores every score: {cause}", fix or fallback


def _sdpa_cause(step: Step) -> tuple[str, str | None]:
    shapes, dtype, scalars, strided = step.inputs
    on_gpu = bool(step.kernels)
    if step.context.fused_sdpa_off:
        return "its fused back ends are switched off", "remove the sdpa_kernel(...) or enable_*_sdp(False) around it"
    if len(shapes) < 3:
        return "the profile has no shapes to say why; record it with record_shapes=True", None
    q, k, v = shapes[:3]
    if not len(q) == len(k) == len(v) == 4:
        return f"q has {len(q)} axes, and the fused ones need 4", "reshape q, k and v to (batch, heads, length, size)"
    if strided:
        return "the last axis of q, k or v is not contiguous", "keep the head size innermost in q, k and v"
    if on_gpu and dtype == "float64":
        return "no fused one takes float64", "cast q, k and v to bfloat16 or float16"
    if q[0] != k[0] or k[1] != v[1]:
        return "the fused ones do not broadcast", "expand k and v to the batch and heads of q"
    if not on_gpu and scalars[4:5] and scalars[4].strip("0."):
        return "on a CPU no fused one has dropout", None
    if not on_gpu and q[3] != v[3]:
        return "on a CPU the fused one needs v's head size to be q's", None
    if on_gpu and q[3] % (4 if dtype == "float32" else 8):
        return f"the head size of {q[3]} is not a multiple of 8", "pad the head size to a multiple of 8"
    if on_gpu and q[1] != k[1] and dtype == "float32":
        return "no fused one takes grouped heads in float32", "cast q, k and v to bfloat16 or float16"
    return "sdpa_kernel ruled out the fused ones, or none takes this mask", None


def swapped_axes(heads: int, *lengths: int) -> list[Hint]:
    if heads <= max(_MOST_HEADS, *lengths):
        return []
    message = f"it has {heads} heads and a length of {max(lengths)}: are those two axes of its inputs swapped?"
    return [Hint("swapped_axes", message)]


def hidden_copies(step: Step, before: Sequence[Step], shapes: dict[str, Shape]) -> list[Hint]:
    """Copies of a fused call's inputs: seqfuse's own, those inside PyTorch's call, and those just ahead of it."""
    if step.mark and "copied" in step.mark:
        names = ", ".join(step.mark["copied"].split())
        return [Hint("copy", f"seqfuse copied {names}, whose layout the kernel cannot read")]
    sizes = {math.prod(shape) for shape in shapes.values()}
    ahead = [shape for each in before if each.action is Action.COPY for shape in each.copies]
    for where, copies in (("inside", step.copies), ("just before", ahead)):
        if found := [shape for shape in copies if math.prod(shape) in sizes]:
            count = "a tensor" if len(found) == 1 else f"{len(found)} tensors"
            advice = "fused kernels read transposed views and grouped heads in place"
            return [Hint("copy", f"{count} the size of an input, {found[0]}, copied {where} the call: {advice}")]
    return []
