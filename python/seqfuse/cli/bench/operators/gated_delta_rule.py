"""The chunked gated delta rule with its L2 norm, beside fla's and transformers' chunked fallback."""

import functools

from torch import Tensor

import seqfuse
from seqfuse.cli.bench.operators import Case, Operator, Run, _delta_rule


def _ours(case: Case, *inputs: Tensor) -> Run:
    return functools.partial(seqfuse.gated_delta_rule, *inputs, normalize_qk=True)


OPERATOR = Operator(
    shape={"batch": 1, "seq": 1024, "heads": 16, "v_heads": 16, "dim": 128, "v_dim": 128},
    inputs=lambda case: _delta_rule.tokens(case, case["seq"]),
    ours=_ours,
    peers={
        "fla": functools.partial(_delta_rule.fla, "chunk_gated_delta_rule"),
        "transformers": functools.partial(_delta_rule.transformers, "torch_chunk_gated_delta_rule"),
    },
    bound="bytes",
)
