"""The ways attention kernels are known to go wrong: layouts, huge offsets and grids, extreme values, changing bits."""

import dataclasses

import pytest
import torch

import attention_cases
import seqfuse
from attention_cases import HEAD_SIZES, Problem, reference
from helpers import assert_same_bits, assert_same_results, assert_threads_change_no_bit, require_memory
from layouts import every_other, misaligned, surrounded_by_nan, with_huge_stride
from seqfuse.frameworks.torch import FRAMEWORK

backend, device, gpu_path = attention_cases.backend, attention_cases.device, attention_cases.gpu_path

each_head_size = pytest.mark.parametrize("head_size", HEAD_SIZES)
each_mask = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def in_memory_order(*order):
    return lambda tensor: tensor.permute(order).contiguous().permute(torch.tensor(order).argsort().tolist())


# Each gives the same values in another layout.
READ_IN_PLACE = {
    "heads-first": in_memory_order(0, 2, 1, 3),
    "length-first": in_memory_order(1, 0, 2, 3),
    "packed": lambda tensor: torch.stack([tensor * torch.nan, tensor, tensor * torch.nan], dim=2)[:, :, 1],
    "nan-margins": surrounded_by_nan,
}
MAY_BE_COPIED = {
    "channels-first": in_memory_order(3, 0, 1, 2),
    "every-other-channel": every_other,
    "odd-rows": lambda tensor: surrounded_by_nan(tensor, margin=1),
    "odd-start": misaligned,
}


@pytest.mark.usefixtures("poison")
class TestLayouts:
    @pytest.mark.parametrize("layout", [*READ_IN_PLACE, *MAY_BE_COPIED])
    @pytest.mark.parametrize("head_size", [64, 104, 256])
    def test_strides_change_no_bit(self, backend, layout, head_size):
        problem = Problem(67, 133, head_size, device=backend.device, heads=4, causal=True)
        tensors = problem.tensors()
        with seqfuse.record_calls() as calls:
            results = problem.run(*map((READ_IN_PLACE | MAY_BE_COPIED)[layout], tensors), deterministic=True)
        assert_same_results(results, problem.run(*tensors, deterministic=True))
        if layout in READ_IN_PLACE:
            assert [call.copied for call in calls] == [(), ()]

    @pytest.mark.parametrize("which", range(4), ids=["q", "k", "v", "dout"])
    def test_each_tensor_has_its_own_strides(self, backend, which):
        problem = Problem(70, 70, 128, device=backend.device)
        tensors = problem.tensors()
        expected = problem.run(*tensors, deterministic=True)
        tensors[which] = surrounded_by_nan(tensors[which].transpose(1, 2)).transpose(1, 2)
        assert_same_results(problem.run(*tensors, deterministic=True), expected)

    @pytest.mark.sanitize
    @pytest.mark.parametrize("axes", [(0,), (1,), (2,), (3,), (0, 1, 2, 3)], ids=str)
    def test_broadcast_tensors(self, backend, axes):
        problem = Problem(20, 33, device=backend.device)
        first = tuple(slice(0, 1) if axis in axes else slice(None) for axis in range(4))
        tensors = [each[first].expand_as(each) for each in problem.tensors()]
        dense = [each.contiguous() for each in tensors]
        assert_same_results(problem.run(*tensors, deterministic=True), problem.run(*dense, deterministic=True))

    @each_mask
    def test_bhsd(self, backend, causal):
        problem = Problem(50, 90, device=backend.device, heads=6, causal=causal)
        tensors = problem.tensors()
        with seqfuse.record_calls() as calls:
            results = problem.run(*(each.transpose(1, 2).contiguous() for each in tensors), layout="bhsd")
        assert [call.copied for call in calls] == [(), ()]
        assert all(each.is_contiguous() for each in results.values())
        problem.judge({name: x if name == "lse" else x.transpose(1, 2) for name, x in results.items()}, tensors)

    def test_the_output_takes_the_memory_order_of_q(self, device):
        q, k, v, _ = Problem(5, 7, device=device, heads=4).tensors()
        for layout in ("heads-first", "length-first"):
            assert seqfuse.attention(moved := READ_IN_PLACE[layout](q), k, v).stride() == moved.stride()
        assert seqfuse.attention(READ_IN_PLACE["packed"](q), k, v).is_contiguous()
        assert seqfuse.attention(MAY_BE_COPIED["channels-first"](q), k, v).is_contiguous()

    @each_head_size
    def test_nan_stays_in_its_batch_item_and_head(self, backend, head_size):
        problem = Problem(70, 70, head_size, device=backend.device, batch=3)
        tensors = problem.tensors()
        expected = problem.run(*tensors, deterministic=True)
        for each in tensors:
            each[0::2], each[:, :, 1] = torch.nan, torch.nan
        for name, value in problem.run(*tensors, deterministic=True).items():
            clean = (1, 0) if name == "lse" else (1, slice(None), 0)
            assert_same_bits(value[clean], expected[name][clean], name)


class TestSizes:
    @pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "length", "heads"])
    def test_offsets_past_32_bits(self, device, monkeypatch, axis):
        """Inputs and outputs are slices of one tensor whose offsets pass 2^31 and 2^32 elements along the axis."""
        problem = Problem(70, 70, device=device, batch=3, heads=3, kv_heads=3, causal=True)
        tensors = problem.tensors()
        require_memory(device, gib=9)
        stacked = torch.stack([*tensors, *(each * torch.nan for each in tensors)])
        stride = (2**32 // (stacked.shape[axis + 1] - 1) // 64 + 1) * 64
        q, k, v, dout, *targets = with_huge_stride(stacked, axis + 1, stride)
        monkeypatch.setattr(FRAMEWORK, "empty_rows_like", lambda like: targets.pop().detach())
        with seqfuse.record_calls() as calls:
            results = problem.run(q, k, v, dout)
        assert not targets
        assert [call.copied for call in calls] == [(), ()]
        problem.judge(results, tensors)

    @pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(65537, 1, 1), (1, 65537, 65537), (1, 65540, 16385)])
    @each_mask
    def test_more_than_65535_batch_items_or_heads(self, device, batch, heads, kv_heads, causal):
        require_memory(device, gib=6 if device == "cuda" else 1)
        Problem(3, 4, 8, torch.float16, device, batch, heads, kv_heads, causal).check()

    @pytest.mark.large
    @pytest.mark.parametrize("shape", [(28800, 15, 16, 72), (65536, 4, 8, 64)], ids=str)
    def test_a_workspace_padded_to_tiles_passes_32_bits(self, gpu_path, shape):
        require_memory("cuda", gib=48)
        batch, length, heads, head_size = shape
        problem = Problem(length, length, head_size, device="cuda", batch=batch, heads=heads, kv_heads=heads)
        tensors = problem.tensors()
        results = problem.run(*tensors)
        assert all(bool(each.isfinite().all()) for each in results.values())
        for items in (slice(0, 64), slice(None, None, 97), slice(-64, None)):
            problem.judge({name: each[items] for name, each in results.items()}, [each[items] for each in tensors])


@pytest.mark.usefixtures("poison")
class TestValues:
    @pytest.mark.parametrize("head_size", [16, *HEAD_SIZES])
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
    def test_a_very_negative_lse_in_a_partial_tile(self, backend, head_size, dtype):
        """A tile's padding scores 0, and exp(0 - lse) overflows."""
        problem = Problem(1, 1, head_size, dtype, backend.device, 1, 1, 1)
        q, k, v, dout = problem.tensors()
        tensors = [q.fill_(3), k.fill_(-3), 3 * v, dout.fill_(1)]
        results = problem.run(*tensors)
        assert torch.equal(results["dv"], dout)
        problem.judge(results, tensors)

    @each_head_size
    @pytest.mark.parametrize("faint", [slice(0, 256), slice(185, None)], ids=["first-tiles", "last-tiles"])
    def test_whole_tiles_of_keys_with_no_weight(self, backend, head_size, faint):
        problem = Problem(40, 441, head_size, device=backend.device, batch=1)
        q, k, v, dout = problem.tensors()
        q[..., 0], k[..., 0] = 1e18, 0
        k[:, faint, :, 0] = -1e18
        results = problem.run(q, k, v, dout)
        assert not results["dk"][:, faint].any()
        assert not results["dv"][:, faint].any()
        exact, plain = problem.references(q, k, v, dout)
        for each in (results, exact, plain):  # the huge channel's gradient would hide the errors of the others
            each["dk"] = each["dk"][..., 1:]
        problem.judge(results, [q, k, v, dout], (exact, plain))

    @each_head_size
    @each_mask
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
    def test_scores_in_the_hundreds(self, backend, head_size, causal, dtype):
        problem = Problem(70, 200, head_size, dtype, backend.device, causal=causal)
        q, k, v, dout = problem.tensors()
        tensors = [8 * q, 8 * k, v, dout]
        problem.judge(problem.run(*tensors), tensors)

    @each_head_size
    @pytest.mark.parametrize("rise", [6.0, 30.0, 150.0, 1500.0, -150.0])
    def test_a_maximum_that_moves_with_every_tile(self, backend, head_size, rise):
        problem = Problem(20, 700, head_size, torch.float16, backend.device, batch=1)
        q, k, v, dout = problem.tensors()
        q[..., 0] = head_size**0.5
        # The keys that count are near 0: a part that they all share would only magnify the rounding in dq.
        k[..., 0] = torch.linspace(0, rise, 700, device=backend.device)[:, None] - max(rise, 0)
        problem.judge(problem.run(q, k, v, dout), [q, k, v, dout])

    def test_scores_in_the_millions_pick_one_key(self, backend):
        q, k, v, dout = (problem := Problem(64, 64, device=backend.device)).tensors()
        keys = 4096 * torch.eye(64, dtype=q.dtype, device=q.device)[None, :, None].expand_as(k).contiguous()
        results = problem.run(keys, keys, v, dout)
        assert torch.equal(results["out"], v)
        assert all(bool(each.isfinite().all()) for each in results.values())

    @pytest.mark.parametrize("with_dout", [False, True], ids=["lse-alone", "lse-and-out"])
    @each_mask
    def test_a_loss_on_lse(self, backend, with_dout, causal):
        problem = Problem(90, 70, device=backend.device, heads=4, causal=causal)
        q, k, v, dout = problem.tensors()
        tensors = [q, k, v, dout if with_dout else None]
        dlse = torch.randn(2, 4, 90).to(backend.device)
        results = problem.run(*tensors, dlse=dlse)
        problem.judge(results, tensors, problem.references(*tensors, dlse))
        assert bool(results["dv"].any()) == with_dout

    def test_split_keys_merged_by_lse_equal_the_whole(self, backend):
        def merged(attend):
            def run(q, k, v, **options):
                pieces = [attend(q, k[:, keys], v[:, keys], **options) for keys in (slice(0, 77), slice(77, None))]
                lses = torch.stack([lse for _, lse in pieces])
                weights = lses.softmax(dim=0).transpose(2, 3)[..., None]
                return (torch.stack([out for out, _ in pieces]) * weights).sum(0).to(q.dtype), lses.logsumexp(dim=0)

            return run

        problem = Problem(50, 200, device=backend.device)
        tensors = problem.tensors()
        whole, plain_pieces = problem.references(*tensors)[0], problem.run(*tensors, merged(reference))
        problem.judge(problem.run(*tensors, merged(seqfuse.attention)), tensors, (whole, plain_pieces))

    def test_split_causal_queries_equal_the_whole(self, backend):
        def in_chunks(q, k, v, **options):
            chunks = [(0, 1), (1, 70), (70, 150)]
            pieces = [seqfuse.attention(q[:, a:b], k[:, :b], v[:, :b], **options) for a, b in chunks]
            return torch.cat([out for out, _ in pieces], dim=1), torch.cat([lse for _, lse in pieces], dim=2)

        problem = Problem(150, 150, device=backend.device, causal=True)
        problem.judge(problem.run(*problem.tensors(), in_chunks), problem.tensors())


class TestSameBits:
    @each_head_size
    @each_mask
    @pytest.mark.parametrize("kv_heads", [2, 16])
    def test_a_deterministic_backward_pass(self, device, head_size, causal, kv_heads):
        problem = Problem(2048, 2048, head_size, device=device, heads=16, kv_heads=kv_heads, causal=causal)
        if device == "cpu":
            problem = dataclasses.replace(problem, queries=100, keys=300, batch=1, heads=4, kv_heads=min(kv_heads, 4))
        tensors = problem.tensors()
        first = problem.run(*tensors, deterministic=True)
        for _ in range(50 if head_size == 128 and kv_heads == 2 else 5):
            assert_same_results(problem.run(*tensors, deterministic=True), first)

    @each_mask
    def test_out_and_lse_without_asking(self, device, causal):
        q, k, v, _ = Problem(500, 700, 128, device=device, heads=32 if device == "cuda" else 2).tensors()
        first, *others = (seqfuse.attention(q, k, v, causal=causal, return_lse=True) for _ in range(5))
        for out, lse in others:
            assert_same_bits(out, first[0])
            assert_same_bits(lse, first[1])

    def test_any_number_of_cpu_threads(self):
        problem = Problem(300, 600, dtype=torch.float32, batch=1, heads=3, kv_heads=3, causal=True)
        tensors = problem.tensors()
        assert_threads_change_no_bit(lambda: problem.run(*tensors))
