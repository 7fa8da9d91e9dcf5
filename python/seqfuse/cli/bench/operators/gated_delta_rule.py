"""The chunked gated delta rule with its L2 norm, beside fla's and transformers' chunked fallback."""

import functools
from collections.abc import Callable

from torch import Tensor

import seqfuse
from seqfuse.cli.bench.operators import Case, Operator, Run, _delta_rule
from seqfuse.reference.gated_delta_rule import gated_delta_rule as reference


def _call(function: Callable[..., Tensor], case: Case, *inputs: Tensor) -> Run:
    return functools.partial(function, *inputs, normalize_qk=True)


OPERATOR = Operator(
    shape={"batch": 1, "seq": 1024, "heads": 16, "v_heads": 16, "dim": 128, "v_dim": 128},
    inputs=lambda case: _delta_rule.tokens(case, case["seq"]),
    ours=functools.partial(_call, seqfuse.gated_delta_rule),
    reference=functools.partial(_call, reference),
    peers={
        "fla": functools.partial(_delta_rule.fla, "chunk_gated_delta_rule"),
        "transformers": functools.partial(_delta_rule.transformers, "torch_chunk_gated_delta_rule"),
    },
    bound="bytes",
)
