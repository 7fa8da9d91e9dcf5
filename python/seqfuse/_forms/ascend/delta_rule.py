"""Inference with the gated delta rule on the vendor's two operators, whose states are bfloat16 and values first."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from seqfuse._forms import checks
from seqfuse._forms.ascend.limits import Operator
from seqfuse._forms.delta_rule import gates, keys_first, normalized, scale_of
from seqfuse._forms.spans import Fields, Form, Slots, widened

_RECURRENT, _CHUNKED = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"
_MOST_STEP_TOKENS = 8
_MOST_HEADS = 64
_MOST_SIZE = 128
_NORM_ROUNDING = 2**-7  # of a unit vector in bfloat16


def route(is_step: bool, call: Fields) -> tuple[str, Form]:
    """Some limits are on values, so this waits for the device."""
    batch, length, heads, value_size = call.v.shape
    lengths = [length] * batch
    if call.cu_seqlens is not None:
        lengths = [b - a for a, b in itertools.pairwise(checks.boundaries("cu_seqlens", call.cu_seqlens, length))]
    operator = Operator(_RECURRENT if is_step and max(lengths, default=0) <= _MOST_STEP_TOKENS else _CHUNKED)
    gk, gv, indices = (call.gk, call.gv, call.state_indices) if is_step else (None, None, None)
    operator.require(is_step or not call.checkpoints, "has no backward pass")
    operator.require(call.v.dtype == torch.bfloat16, "takes only bfloat16")
    operator.require(max(call.k.shape[3], value_size) <= _MOST_SIZE, f"takes head sizes up to {_MOST_SIZE}")
    operator.require(0 < heads <= _MOST_HEADS, f"takes 1 to {_MOST_HEADS} heads")
    operator.require(min(lengths, default=0) > 0, "takes no empty sequence")
    operator.require(gv is None, "has no gv")
    operator.require(gk is None or operator.name == _RECURRENT, "has no gk")

    def packed(tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1)[: sum(lengths)].contiguous()

    g, beta = map(packed, gates(call, call.v, *map(widened, (call.g, call.beta, call.A_log, call.dt_bias))))
    q, k = (normalized(call, packed(each).float()) for each in (call.q, call.k))
    if not call.normalize_qk:
        operator.require(torch.stack([q, k]).square().sum(3).max() <= 1 + _NORM_ROUNDING, "needs normalised q and k")
    if operator.name == _CHUNKED:
        operator.require(((g >= -1) & (g <= 0)).all(), "needs log decays in [-1, 0]")

    tokens = q.bfloat16(), k.bfloat16(), packed(call.v)
    options = {"beta": beta.bfloat16(), "g": g, "scale": scale_of(call)}
    if gk is not None:
        options["gk"] = packed(gk).float()
    return operator.name, functools.partial(_run, operator, tokens, options, lengths, indices)


def _run(operator: Operator, tokens: Any, options: Any, lengths: list[int], indices: Any, call: Fields) -> None:
    initial, final = (None if x is None else x.mT for x in keys_first(call, call.initial_state, call.final_state))
    if initial is None:
        initial = call.v.new_zeros(len(lengths), *call.v.shape[2:], call.k.shape[3])
    slots = Slots(initial, indices)
    states = slots.read().bfloat16().contiguous()
    counts = torch.tensor(lengths, dtype=torch.int32, device=states.device)
    ends = [0, *itertools.accumulate(lengths)]
    if operator.name == _CHUNKED:
        out, states = operator(*tokens, initial_state=states, actual_seq_lengths=counts, **options)
    else:
        # Each token leaves its state in a slot of its own, and a sequence starts from its first token's.
        states = states[[sequence for sequence, count in enumerate(lengths) for _ in range(count)]]
        each_token = torch.arange(ends[-1], dtype=torch.int32, device=states.device)
        out = operator(*tokens, states, actual_seq_lengths=counts, ssm_state_indices=each_token, **options)
        states = states[[end - 1 for end in ends[1:]]]

    used = ends[-1] // len(call.out)
    call.out[:, :used] = out.unflatten(0, (-1, used))
    call.out[:, used:].zero_()
    slots.clear_padding(call.out, None if call.cu_seqlens is None else ends)
    if final is not None:
        Slots(final, indices).write(states)
