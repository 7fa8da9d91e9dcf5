"""The causal convolution with SiLU, beside causal-conv1d and PyTorch's grouped convolution."""

import functools

from torch import Tensor
from torch.nn.functional import conv1d, silu

import seqfuse
from seqfuse.cli.bench.operators import Case, Operator, Run, import_peer, require_gpu

_PEER_MAX_WIDTH = 4


def _inputs(case: Case) -> tuple[Tensor, ...]:
    batch, channels, length = case["batch"], case["channels"], case["seq"]
    x = case.randn(batch, length, channels).mT if case["channel_last"] else case.randn(batch, channels, length)
    return x, case.randn(channels, case["width"]), case.randn(channels)


def _ours(case: Case, x: Tensor, weight: Tensor, bias: Tensor) -> Run:
    return functools.partial(seqfuse.causal_conv1d, x, weight, bias, activation="silu")


def _causal_conv1d(case: Case, x: Tensor, weight: Tensor, bias: Tensor) -> Run:
    require_gpu(case)
    peer = import_peer("causal_conv1d")
    if case["width"] > _PEER_MAX_WIDTH:
        raise NotImplementedError(f"its widths end at {_PEER_MAX_WIDTH}")
    return functools.partial(peer.causal_conv1d_fn, x, weight, bias, activation="silu")


def _torch(case: Case, x: Tensor, weight: Tensor, bias: Tensor) -> Run:
    _, channels, length = x.shape
    return lambda: silu(conv1d(x, weight[:, None], bias, padding=case["width"] - 1, groups=channels)[:, :, :length])


OPERATOR = Operator(
    shape={"batch": 1, "channels": 4096, "seq": 2048, "width": 4, "channel_last": False},
    inputs=_inputs,
    ours=_ours,
    reference=_torch,
    peers={"causal-conv1d": _causal_conv1d, "torch-conv1d": _torch},
    unfused="torch-conv1d",
    bound="bytes",
)
