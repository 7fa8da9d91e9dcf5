"""One decode step of the gated delta rule into a new state, beside fla's and transformers' fallback."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import seqfuse
from seqfuse.cli.bench.operators import Case, Operator, Run, _delta_rule
from seqfuse.reference.gated_delta_rule import gated_delta_rule as reference


def _inputs(case: Case) -> tuple[Tensor, ...]:
    state = case.randn(case["batch"], case["v_heads"], case["dim"], case["v_dim"], dtype=torch.float32)
    return *_delta_rule.tokens(case, 1), state


def _call(function: Callable[..., Any], case: Case, *inputs: Tensor) -> Run:
    call = functools.partial(function, *inputs[:5], normalize_qk=True, initial_state=inputs[5], return_final_state=True)
    return lambda: call()[0]


OPERATOR = Operator(
    shape={"batch": 4, "heads": 16, "v_heads": 32, "dim": 128, "v_dim": 128},
    inputs=_inputs,
    ours=functools.partial(_call, seqfuse.gated_delta_rule_step),
    reference=functools.partial(_call, reference),
    peers={
        "fla": functools.partial(_delta_rule.fla, "fused_recurrent_gated_delta_rule"),
        "transformers": functools.partial(_delta_rule.transformers, "torch_recurrent_gated_delta_rule"),
    },
    bound="bytes",
    step=True,
)
