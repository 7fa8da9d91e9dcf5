"""What each rank runs for test_distributed.py: `torchrun ... distributed_checks.py DEVICE FOLDER`.

Every rank makes the same whole problem, and compares its share of the results with the single-process operator's. Rank
r writes FOLDER/r.json, which maps each check's name to null or to its failure.
"""

import contextlib
import datetime
import json
import pathlib
import re
import sys
import traceback
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed as dist

import seqfuse
from seqfuse import distributed as parallel
from seqfuse import nn

CHECKS = {}
BATCH, WIDTH = 2, 32


def check(function=None, **variants):
    """Registers a check, or one for each variant: a dict of keyword arguments."""
    if function is None:
        return partial(check, **variants)
    named = {f"{function.__name__}-{name}": partial(function, **options) for name, options in variants.items()}
    CHECKS.update(named or {function.__name__: function})
    return function


def tokens(device, *shape):
    return torch.randn(shape).to(device, torch.float32 if device == "cpu" else torch.bfloat16)


def weights(device, *shape, low=-1.0, high=1.0):
    return torch.empty(shape).uniform_(low, high).to(device)


def assert_close(actual, expected, name):
    """Equal but for the order of sums, and on a GPU for the rounding of each rank's part to bfloat16."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    error, size = (each.to(torch.complex128).norm().item() for each in (actual - expected, expected))
    assert error <= (0.02 if actual.is_cuda else 2e-5) * size, f"{name}: error {error:.3g} in a norm of {size:.3g}"


def summed(tensor, group=None):
    total = tensor.clone()
    dist.all_reduce(torch.view_as_real(total) if total.is_complex() else total, group=group)
    return total


def compare(shared, whole, sharded, replicated, cut, cut_outputs=None, group=None):
    """`sharded` and `replicated` are keyword arguments; cut(tensor) gives this rank's tokens of one of the first or of
    an output. An output that cut_outputs leaves as None does not count on this rank."""

    def leaves(arguments, select=lambda tensor: tensor):
        return {name: select(value).detach().requires_grad_() for name, value in arguments.items()}

    ours, theirs = leaves(sharded, cut) | leaves(replicated), leaves(sharded) | leaves(replicated)
    actual, expected = (each if isinstance(each, tuple) else (each,) for each in (shared(**ours), whole(**theirs)))
    upstream = [torch.randn(each.shape, dtype=each.dtype).to(each.device) for each in expected]
    torch.autograd.backward(expected, upstream)
    select = cut_outputs or (lambda outputs: [cut(each) for each in outputs])
    used = [each for each in zip(actual, select(expected), select(upstream), strict=True) if each[1] is not None]
    torch.autograd.backward([each[0] for each in used], [each[2] for each in used])
    with torch.no_grad():
        inference = shared(**ours)
    totals = {name: summed(ours[name].grad, group) for name in replicated}  # before a failure could stop one rank
    assert torch.equal(inference[0] if isinstance(inference, tuple) else inference, actual[0])
    for index, (output, wanted, _) in enumerate(used):
        assert_close(output, wanted, f"output {index}")
    for name in sharded:
        assert_close(ours[name].grad, cut(theirs[name].grad), f"d{name}")
    for name, total in totals.items():
        assert_close(total, theirs[name].grad, f"d{name}")


def qkv(device, heads=4, kv_heads=2):
    length = 18 * dist.get_world_size()
    return {name: tokens(device, BATCH, length, heads if name == "q" else kv_heads, 64) for name in "qkv"}


@check(
    full={},
    causal={"causal": True},
    zigzag={"causal": True, "zigzag": True, "scale": 0.3, "softcap": 5.0},
    full_zigzag={"zigzag": True},
)
def ring(device, zigzag=False, group=None, **options):
    cut = partial(parallel.shard, zigzag=zigzag, group=group)
    compare(
        partial(parallel.ring_attention, zigzag=zigzag, return_lse=True, group=group, **options),
        partial(seqfuse.attention, return_lse=True, **options),
        qkv(device, heads=3, kv_heads=1),
        {},
        partial(cut, axis=1),
        lambda outputs: (cut(outputs[0], 1), cut(outputs[1], 2)),
    )


@check
def zigzag_balances_the_work(device):
    inputs = [parallel.shard(each, 1, zigzag=True).requires_grad_() for each in qkv(device).values()]
    with seqfuse.record_calls() as calls:
        parallel.ring_attention(*inputs, causal=True, zigzag=True).square().sum().backward()
    flops = parallel.unshard(torch.tensor([sum(call.flops for call in calls)], dtype=torch.float64), 0)
    assert flops.min() == flops.max() > 0


@check
def the_ring_sends_before_it_computes(device):
    """Each block but the last is computed while the next one's transfer is under way."""
    under_way, send = [], dist.batch_isend_irecv

    def record(operations):
        under_way.append(len(calls))
        return send(operations)

    with seqfuse.record_calls() as calls, mock.patch.object(dist, "batch_isend_irecv", record):
        parallel.ring_attention(*(parallel.shard(each, 1) for each in qkv(device).values()))
    assert under_way == list(range(dist.get_world_size() - 1))


@check(
    full={"kv_heads": 4},
    window={"causal": True, "window": (20, 0), "softcap": 5.0, "kv_heads": 1},
    packed={"causal": True, "packed": True},
)
def all_to_all(device, kv_heads=2, packed=False, **options):
    inputs = qkv(device, kv_heads=kv_heads)
    bounds = None
    if packed:
        inputs = {name: each[:1] for name, each in inputs.items()}
        bounds = torch.tensor([0, 5, 30, inputs["q"].shape[1]], device=device)
    options["alibi_slopes"] = weights(device, 4, low=0.0, high=0.2)
    compare(
        partial(parallel.all_to_all_attention, cu_seqlens=bounds, **options),
        partial(seqfuse.attention, cu_seqlens_q=bounds, cu_seqlens_k=bounds, **options),
        inputs,
        {"sinks": weights(device, 4)},
        partial(parallel.shard, axis=1),
    )


def compare_recurrence(name, axis, sharded, replicated, group=None, lengths=(140, 3, 70, 17), **options):
    """Runs of uneven lengths, of which the first has checkpoints."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    is_end = rank == (0 if options.get("reverse") else size - 1)
    sharded = sharded(sum(lengths[:size]))

    def cut(tensor):
        return tensor.narrow(axis, sum(lengths[:rank]), lengths[rank])

    compare(
        partial(getattr(parallel, name), return_final_state=True, group=group, **options),
        partial(getattr(seqfuse, name), return_final_state=True, **options),
        sharded,
        replicated,
        cut,
        lambda outputs: (cut(outputs[0]), outputs[1] if is_end else None),
        group,
    )


@check(plain={}, from_a_state={"with_state": True})
def conv(device, with_state=False):
    replicated = {"weight": weights(device, 8, 4), "bias": weights(device, 8)}
    if with_state:
        replicated["initial_state"] = tokens(device, BATCH, 8, 3)
    compare_recurrence("causal_conv1d", 2, lambda n: {"x": tokens(device, BATCH, 8, n)}, replicated, activation="silu")


# The decays below are slow, so that a state still counts after the longest run.


@check(forward={}, reverse={"reverse": True}, complex={"is_complex": True}, empty_run={"lengths": (9, 0, 0, 5)})
def scan(device, is_complex=False, **options):
    def sharded(n):
        result = {name: tokens(device, BATCH, 8, n) for name in ("u", "delta", "z")}
        return result if is_complex else result | {name: tokens(device, BATCH, 4, n) for name in "BC"}

    replicated = {"A": weights(device, 8, 4, low=-0.05, high=0.0), "initial_state": weights(device, BATCH, 8, 4)}
    if is_complex:
        replicated |= {name: weights(device, 8, 4) for name in "BC"}
        replicated = {name: torch.complex(each, weights(device, *each.shape)) for name, each in replicated.items()}
    replicated |= {"D": weights(device, 8), "delta_bias": weights(device, 8, low=-3.0, high=-2.0)}
    compare_recurrence("selective_scan", 2, sharded, replicated, delta_softplus=True, **options)


@check(plain={}, limited={"dt_limit": (0.05, 0.2)})
def ssd(device, **options):
    def sharded(n):
        shapes = {"x": (4, 8), "z": (4, 8), "dt": (4,), "B": (2, 16), "C": (2, 16)}
        return {name: tokens(device, BATCH, n, *shape) for name, shape in shapes.items()}

    replicated = {"A": weights(device, 4, low=-0.05, high=0.0), "dt_bias": weights(device, 4, low=-3.0, high=-2.0)}
    compare_recurrence("ssd", 1, sharded, replicated | {"D": weights(device, 4)}, dt_softplus=True, **options)


@check(keys_first={}, values_first={"state_v_first": True})
def delta_rule(device, **options):
    def sharded(n):
        shapes = {"q": (1, 32), "k": (1, 32), "v": (2, 16), "g": (2,)}
        result = {name: tokens(device, BATCH, n, *shape) for name, shape in shapes.items()}
        return result | {"beta": tokens(device, BATCH, n, 2) - 1}

    state = weights(device, BATCH, 2, *((16, 32) if options.get("state_v_first") else (32, 16)))
    replicated = {"A_log": weights(device, 2, low=-6.0, high=-5.0), "initial_state": state}
    compare_recurrence(
        "gated_delta_rule", 1, sharded, replicated, normalize_qk=True, beta_activation="sigmoid", **options
    )


@check
def subgroups(device):
    """All ranks but the first, so that places in the group are not global ranks: a group of one, or of three."""
    group = dist.new_group(range(1, dist.get_world_size()))
    if dist.get_rank() == 0:
        expect_error("group: got one without this process", parallel.shard, tokens(device, 4), 0, group=group)
        return
    ring(device, causal=True, zigzag=True, group=group)
    delta_rule(device, group=group)


@check
def unshard_undoes_shard(device):
    whole = tokens(device, 3, 4 * dist.get_world_size())
    for zigzag in (False, True):
        assert torch.equal(parallel.unshard(parallel.shard(whole, -1, zigzag=zigzag), -1, zigzag=zigzag), whole)


@check
def activation_checkpointing_and_autocast(device):
    def block(operators, attend, x, weight):
        with torch.autocast(device, torch.float16):
            y = operators.causal_conv1d(x.flatten(2).mT, weight).mT.reshape(x.shape)
            y = operators.gated_delta_rule(y, y, y, normalize_qk=True)
            return attend(y, y, y, causal=True)

    def shared(x, weight):
        return torch.utils.checkpoint.CheckpointFunction.apply(
            partial(block, parallel, parallel.ring_attention), False, x, weight
        )

    x, weight = weights(device, 1, 8 * dist.get_world_size(), 1, 64).requires_grad_(), weights(device, 64, 4)
    gradients = []
    for function, cut in (
        (shared, partial(parallel.shard, axis=1)),
        (partial(block, seqfuse, seqfuse.attention), None),
    ):
        x.grad = None
        out = function(cut(x) if cut else x, weight)
        assert out.dtype == torch.float16
        out.float().square().sum().backward()
        gradients.append(summed(x.grad) if cut else x.grad)
    error, size = (gradients[0] - gradients[1]).norm(), gradients[1].norm()
    assert error <= 0.01 * size, f"error {error:.3g} in a norm of {size:.3g}"


@check
def a_compiled_function_may_call_them(device):
    def function(x):
        return parallel.ring_attention(x * 2, x, x, causal=True) + 1

    x = tokens(device, 1, 4, 1, 64)
    assert torch.equal(torch.compile(function, backend="eager")(x), function(x))


def expect_error(message, function, *arguments, **keywords):
    with pytest.raises(ValueError, match=f"^{re.escape(message)}"):
        function(*arguments, **keywords)


@check
def errors_leave_the_group_usable(device):
    q, x = tokens(device, 1, 5, 3, 64), tokens(device, 1, 8, 2)
    expect_error("tensor: got 5 tokens along axis 1, expected a multiple", parallel.shard, q, 1)
    expect_error("axis: got 4", parallel.unshard, q, 4)
    expect_error(
        "q: got 5 tokens along axis 1, expected a multiple of 2", parallel.ring_attention, q, q, q, zigzag=True
    )
    expect_error("k: got shape (1, 4, 3, 64), expected (batch=1, length=5", parallel.ring_attention, q, q[:, :4], q)
    expect_error("scale: got -1", parallel.ring_attention, q, q, q, scale=-1.0)
    expect_error("q: got 3 heads, expected a multiple of", parallel.all_to_all_attention, q, q, q)
    expect_error("x: got shape (1, 8, 2), expected", parallel.causal_conv1d, x, weights(device, 8, 4))
    expect_error("initial_state: got shape", parallel.gated_delta_rule, q, q, q, initial_state=weights(device, 1))
    ring(device)


def model(device):
    layers = (
        nn.RMSNorm(WIDTH),
        nn.Mamba(WIDTH, d_state=4),
        nn.LayerNorm(WIDTH),
        nn.Mamba2(WIDTH, d_state=16, headdim=16),
        nn.GatedDeltaNet(WIDTH, num_heads=2, head_dim=8),
    )
    return torch.nn.Sequential(*layers).to(device)


def with_ddp(layers):
    return torch.nn.parallel.DistributedDataParallel(layers)


def with_fsdp(layers, dtype=None):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for each in (*layers, layers):
        fully_shard(each, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    return layers


@check(ddp={"wrap": with_ddp}, fsdp={"wrap": with_fsdp})
def data_parallel(device, wrap):
    """Two steps of training on a share of the batch each, against the same on all of it."""
    ours, theirs = model(device), model(device)
    ours.load_state_dict(theirs.state_dict())
    wrapped, x = wrap(ours), tokens(device, dist.get_world_size(), 70, WIDTH)
    gradients = []
    for layers, batch in ((wrapped, parallel.shard(x, 0)), (theirs, x)):
        for _ in range(2):
            layers.zero_grad()
            layers(batch).square().mean().backward()
            with torch.no_grad():
                for each in layers.parameters():
                    each -= 0.1 * each.grad
        gradients.append([getattr(each.grad, "full_tensor", each.grad.clone)() for each in layers.parameters()])
    for (name, _), actual, expected in zip(theirs.named_parameters(), *gradients, strict=True):
        assert_close(actual, expected, name)


@check
def data_parallel_fsdp_in_mixed_precision(device):
    """FSDP hands a layer every weight in bfloat16, even those that it would keep in float32."""
    ours, theirs = model(device), model(device)
    theirs.load_state_dict(ours.state_dict())
    x = parallel.shard(tokens(device, dist.get_world_size(), 70, WIDTH).bfloat16(), 0)
    outputs = with_fsdp(ours, torch.bfloat16)(x), theirs.bfloat16()(x)
    for each in outputs:
        each.float().square().mean().backward()
    means = [summed(each.grad.float()) / dist.get_world_size() for each in theirs.parameters()]
    gradients = [each.grad.full_tensor() for each in ours.parameters()]
    assert torch.equal(*outputs)
    for (name, _), actual, expected in zip(theirs.named_parameters(), gradients, means, strict=True):
        assert_close(actual, expected, name)


def names(device):
    """FSDP's fully_shard came with torch 2.6."""
    left_out = "data_parallel" if device == "cuda" else "fsdp" if torch.__version__ < "2.6" else None
    return [name for name in CHECKS if left_out is None or left_out not in name]


def through_the_host(operations, send=dist.batch_isend_irecv):
    """Ranks that share one GPU cannot use NCCL, and gloo sends only the host's tensors from one rank to another."""
    staged = [dist.P2POp(each.op, each.tensor.cpu(), each.peer, each.group, each.tag) for each in operations]

    def wait(request, operation, copy):
        request.wait()
        if operation.op is dist.irecv:
            operation.tensor.copy_(copy.tensor)

    return [mock.Mock(wait=partial(wait, *each)) for each in zip(send(staged), operations, staged, strict=True)]


def main(device, folder):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    failures = {}
    with (
        mock.patch.object(dist, "batch_isend_irecv", through_the_host) if device == "cuda" else contextlib.nullcontext()
    ):
        for name in names(device):
            torch.manual_seed(0)
            try:
                CHECKS[name](device)
                failures[name] = None
            except AssertionError as error:  # after any other error the ranks may be out of step, so it ends the launch
                failures[name] = f"{error} (line {traceback.extract_tb(error.__traceback__)[-1].lineno})"
    pathlib.Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
