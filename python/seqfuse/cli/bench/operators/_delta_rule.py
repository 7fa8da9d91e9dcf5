"""What the gated delta rule's two forms share: their inputs and their peers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from seqfuse.cli.bench.operators import Case, Run, import_peer, require_gpu


def tokens(case: Case, length: int) -> tuple[Tensor, ...]:
    """q, k, v, g and beta. The decay is weak, as in a trained model."""
    keys, values = (case["batch"], length, case["heads"]), (case["batch"], length, case["v_heads"])
    q, k, v = case.randn(*keys, case["dim"]), case.randn(*keys, case["dim"]), case.randn(*values, case["v_dim"])
    return q, k, v, -softplus(case.randn(*values, dtype=torch.float32) - 4), case.randn(*values).sigmoid()


def fla(name: str, case: Case, *inputs: Tensor) -> Run:
    require_gpu(case)
    return _with_fla_keywords(getattr(import_peer("fla.ops.gated_delta_rule"), name), *inputs)


def transformers(name: str, case: Case, *inputs: Tensor) -> Run:
    if case.device != "cpu":
        raise ImportError("a peer for the CPU")
    # Unwrapped, or it would hand the call to whatever is installed as fla.
    fallback = inspect.unwrap(getattr(import_peer("transformers.models.qwen3_next.modeling_qwen3_next"), name))
    sharing = case["v_heads"] // case["heads"]

    def with_keys_repeated(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
        if sharing > 1:  # as its layer does
            q, k = q.repeat_interleave(sharing, dim=2), k.repeat_interleave(sharing, dim=2)
        return fallback(q, k, v, **keywords)

    return _with_fla_keywords(with_keys_repeated, *inputs)


def _with_fla_keywords(function: Callable[..., Any], *inputs: Tensor) -> Run:
    q, k, v, g, beta, *state = inputs
    states = {"initial_state": state[0] if state else None, "output_final_state": bool(state)}
    call = functools.partial(function, q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, **states)
    return lambda: call()[0]
