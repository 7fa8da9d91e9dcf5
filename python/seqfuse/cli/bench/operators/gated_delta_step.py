"""One decode step of the gated delta rule into a new state, beside fla's and transformers' fallback."""

import functools

import torch
from torch import Tensor

import seqfuse
from seqfuse.cli.bench.operators import Case, Operator, Run, _delta_rule


def _inputs(case: Case) -> tuple[Tensor, ...]:
    state = case.randn(case["batch"], case["v_heads"], case["dim"], case["v_dim"], dtype=torch.float32)
    return *_delta_rule.tokens(case, 1), state


def _ours(case: Case, *inputs: Tensor) -> Run:
    call = functools.partial(
        seqfuse.gated_delta_rule_step, *inputs[:5], normalize_qk=True, initial_state=inputs[5], return_final_state=True
    )
    return lambda: call()[0]


OPERATOR = Operator(
    shape={"batch": 4, "heads": 16, "v_heads": 32, "dim": 128, "v_dim": 128},
    inputs=_inputs,
    ours=_ours,
    peers={
        "fla": functools.partial(_delta_rule.fla, "fused_recurrent_gated_delta_rule"),
        "transformers": functools.partial(_delta_rule.transformers, "torch_recurrent_gated_delta_rule"),
    },
    bound="bytes",
    step=True,
)
