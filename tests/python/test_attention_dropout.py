"""Attention's dropout: its statistics, and the same mask wherever it has to be drawn again."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attention_cases
import seqfuse
from attention_options import Case, judge, run
from helpers import assert_same_bits
from seqfuse.reference.attention import dropout_keeps

backend, device, gpu_path = attention_cases.backend, attention_cases.device, attention_cases.gpu_path

SIZE = 128


def masks(device, dropout, seed, heads=4, dtype=torch.float16):
    """The (2, heads, SIZE, SIZE) masks of both passes. With equal scores and identity matrices for v and dout, the
    output and dv are multiples of them."""
    zeros = torch.zeros(2, heads, SIZE, 64, dtype=dtype, device=device)
    identity = torch.eye(SIZE, dtype=dtype, device=device).repeat(2, heads, 1, 1)
    v = identity.clone().requires_grad_()
    seed = torch.tensor([seed], device=device)
    out = seqfuse.attention(zeros, zeros, v, layout="bhsd", dropout=dropout, dropout_seed=seed)
    torch.testing.assert_close(out.max().item(), 1 / SIZE / (1 - dropout), rtol=2e-3, atol=0)
    return out > 0, torch.autograd.grad(out, v, identity)[0].mT > 0


def assert_share(events, share, name):
    """Within five standard deviations of independent draws."""
    deviations = (events.double().mean().item() - share) / (share * (1 - share) / events.numel()) ** 0.5
    assert abs(deviations) < 5, f"{name}: {deviations:.1f} standard deviations from {share:.4f}"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["half", "fp32"])
@pytest.mark.parametrize("seed", [0, -(2**63), 0x0123456789ABCDEF])
def test_both_passes_draw_the_references_mask(backend, seed, dtype):
    forward, backward = masks(backend.device, 0.3, seed, heads=2, dtype=dtype)
    expected = dropout_keeps(0.3, torch.tensor([seed]), forward.shape)
    for name, mask in (("forward", forward), ("backward", backward)):
        wrong = (mask.cpu() != expected).nonzero()
        assert len(wrong) == 0, f"{name}: {len(wrong)} wrong, the first at (item, head, query, key) {wrong[0].tolist()}"


@pytest.mark.parametrize("dropout", [0.002, 0.1, 0.5, 0.9])
def test_the_keep_rate(device, dropout):
    kept, _ = masks(device, dropout, 7, heads=16)
    assert_share(kept, 1 - dropout, "all")
    for name, axis in (("a head", 1), ("a query", 2), ("a key", 3)):
        for each in kept.cpu().unbind(axis):
            assert_share(each, 1 - dropout, name)


def test_draws_are_independent(device):
    kept, next_seed = (masks(device, 0.5, seed, heads=16)[0] for seed in (1, 2))
    pairs = {"the next seed": (kept, next_seed), "transposed": (kept[..., :64, 64:], kept.mT[..., :64, 64:])}
    for name, axis in (("items", 0), ("heads", 1), ("queries", 2), ("keys", 3)):
        for step in (step for step in (1, 2, 8, 64) if step < kept.shape[axis]):
            count = kept.shape[axis] - step
            pairs[f"{name} {step} apart"] = kept.narrow(axis, 0, count), kept.narrow(axis, step, count)
    columns = kept[..., 0::2] ^ kept[..., 1::2]  # the hash starts from an XOR of the query's word and the key's
    pairs["the corners of a square"] = columns[:, :, 0::2], columns[:, :, 1::2]
    for name, (first, second) in pairs.items():
        assert_share(first == second, 0.5, name)


def unseeded(device):
    arguments = Case(40, 50, device=device, dropout=0.3, deterministic=True).arguments()
    del arguments["dropout_seed"]
    return arguments


def test_torchs_generator_decides(device):
    arguments = unseeded(device)
    torch.manual_seed(5)
    first, second = run(arguments), run(arguments)
    assert not torch.equal(first["out"], second["out"])
    torch.manual_seed(5)
    judge(first, arguments | {"dropout_seed": torch.randint(2**63 - 1, (1,), device=device)})
    assert_same_bits(run(arguments)["dq"], second["dq"])


def test_no_dropout_leaves_the_generator_alone():
    arguments, before = unseeded("cpu"), torch.get_rng_state()
    run(arguments | {"dropout": 0.0})
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_draws_the_same_mask(device, reentrant):
    arguments, gradients = unseeded(device), []
    attend = functools.partial(seqfuse.attention, dropout=0.3, deterministic=True)
    for function in (attend, functools.partial(checkpoint, attend, use_reentrant=reentrant)):
        torch.manual_seed(5)
        leaves = [arguments[name].clone().requires_grad_() for name in "qkv"]
        out = function(*leaves)
        torch.rand(3, device=device)
        out.backward(arguments["dout"])
        gradients.append(torch.cat([each.grad.flatten() for each in leaves]))
    assert_same_bits(*gradients)


def test_each_replay_of_a_graph_draws_a_new_mask(gpu_path):
    arguments = unseeded("cuda")
    run(arguments)
    graph, outputs = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        results = run(arguments)
    torch.cuda.synchronize()  # a capture writes torch's seed on its own stream, which could overtake a replay's
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        for name, value in run(arguments).items():
            assert_same_bits(results[name], value, name)
        outputs.append(results["out"].clone())
    assert not torch.equal(*outputs)
