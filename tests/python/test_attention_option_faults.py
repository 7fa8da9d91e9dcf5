"""The known faults of attention kernels that take an option to show: packs, masks, biases, caches."""

import pytest
import torch

import attention_cases
import seqfuse
from attention_options import Case, check, judge, references_of, run, with_faint_rows
from helpers import (
    all_changed,
    assert_same_bits,
    assert_same_results,
    assert_threads_change_no_bit,
    changed,
    require_memory,
)
from layouts import axes_reversed, every_other, misaligned, surrounded_by_nan, with_huge_stride

backend, device, gpu_path = attention_cases.backend, attention_cases.device, attention_cases.gpu_path

ALL_LIMITS = "query_lengths key_lengths key_starts"
INDICES = ("cu_seqlens_q", "cu_seqlens_k", "query_lengths", "key_lengths", "key_starts", "cache_rows", "page_table")

# Between them they reach every family of kernels.
FAMILIES = {
    "band": Case(100, 150, window=(70, 9), softcap=5.0, sinks=True, dlse=True),
    "packed": Case(100, 100, sequences=4, packed="qk", limits=ALL_LIMITS, causal=True),
    "scores": Case(70, 136, mask="b1qk", bias="1hqk", slopes="sequences", dropout=0.1, sinks=True, dlse=True),
    "key_bias": Case(70, 100, bias="1h1k", wide_bias=True),
    "decode_pages": Case(2, 300, heads=8, page_size=16, limits="key_lengths key_starts", sinks=True),
    "decode_rows": Case(1, 300, heads=8, cache_rows=True, limits="key_lengths", splits=3),
    "fp32": Case(40, 70, 20, torch.float32, packed="qk", bias="111k", sinks=True),
}
each_family = pytest.mark.parametrize("case", FAMILIES.values(), ids=FAMILIES)


@pytest.mark.usefixtures("poison")
class TestLayouts:
    @each_family
    @pytest.mark.parametrize("change", [every_other, axes_reversed, misaligned], ids=lambda each: each.__name__)
    def test_strides_of_every_tensor(self, device, case, change):
        arguments = case.but(device=device, deterministic=True).arguments()
        assert_same_results(run(all_changed(arguments, change)), run(arguments))

    @pytest.mark.parametrize("margin", [1, 8])
    def test_a_bias_that_is_a_slice_of_a_larger_one(self, backend, margin):
        arguments = Case(70, 72, device=backend.device, bias="bhqk", deterministic=True).arguments()
        assert_same_results(run(arguments | {"bias": surrounded_by_nan(arguments["bias"], margin)}), run(arguments))

    @pytest.mark.parametrize("axis", range(4))
    def test_a_stride_of_0_in_an_axis_of_full_size(self, device, axis):
        arguments = Case(40, 72, device=device, mask="bhqk", bias="bhqk", dlse=True, deterministic=True).arguments()

        def expanded(tensor):
            return tensor.narrow(min(axis, tensor.ndim - 1), 0, 1).expand_as(tensor)

        arguments = changed(arguments, expanded, ("mask", "bias", "dlse"))
        assert_same_results(run(arguments), run(all_changed(arguments, torch.Tensor.contiguous)))

    def test_a_mask_over_broadcast_keys_at_d512(self, backend):
        arguments = Case(5, 33, 512, device=backend.device, sequences=1, kv_heads=4, mask="11qk").arguments()
        arguments = changed(arguments, lambda x: x[:, :, :1].expand_as(x), "kv") | {"deterministic": True}
        assert_same_results(check(arguments), run(all_changed(arguments, torch.Tensor.contiguous)))

    def test_masks_and_biases_with_fewer_axes(self, device):
        arguments = Case(20, 24, device=device, mask="111k", bias="1hqk", deterministic=True).arguments()
        results = run(arguments | {"mask": arguments["mask"][0, 0, 0], "bias": arguments["bias"][0]})
        assert_same_results(results | {"dbias": results["dbias"][None]}, run(arguments))


@pytest.mark.usefixtures("poison")
class TestUnusedMemory:
    @pytest.mark.parametrize("queries", [1, 70], ids=["decode", "prefill"])
    def test_nan_in_the_rest_of_a_cache(self, backend, queries):
        arguments = Case(queries, 128, device=backend.device, sequences=4, heads=8, kv_heads=8).arguments()
        lengths = torch.tensor([32, 64, 96, 48], device=backend.device)
        unused = (torch.arange(128, device=backend.device) >= lengths[:, None])[..., None, None]
        arguments |= {"key_lengths": lengths, "deterministic": True}
        with_nan, with_zeros = (
            changed(arguments, lambda x, y=y: x.masked_fill(unused, y), "kv") for y in (torch.nan, 0)
        )
        assert_same_results(run(with_nan), run(with_zeros))

    def test_spare_rows_after_a_pack(self, backend):
        size, dtype = (64, torch.bfloat16) if backend.is_cuda else (8, torch.float32)
        lengths = (144, 288, 512)
        results = check(Case(lengths, lengths, size, dtype, backend.device, 3, 1, 1, packed="qk").arguments())
        assert results["out"].shape[1] == 946
        assert not any(results[name][:, 944:].any() for name in ("out", "dq", "dk", "dv"))

    @pytest.mark.parametrize("head_size", [64, 256])
    @pytest.mark.parametrize("keys", [(0, 3, 0, 5), (4, 3, 2, 5), (4, 0, 2, 5)], ids=str)
    def test_empty_sequences_in_a_pack(self, backend, head_size, keys):
        Case((0, 1, 0, 1), keys, head_size, device=backend.device, sequences=4, heads=9, kv_heads=3, packed="qk",
             causal=True).check()  # fmt: skip

    @pytest.mark.parametrize("family", ["packed", "decode_pages", "decode_rows", "fp32"])
    @pytest.mark.parametrize("value", [-1, 2**30], ids=["negative", "huge"])
    def test_indices_out_of_range(self, device, family, value):
        """They are refused wherever they can be seen. Otherwise they are clamped, and the guard bands stay whole."""
        arguments = FAMILIES[family].but(device=device).arguments()
        for name in sorted(arguments.keys() & INDICES):
            bad = arguments | {name: torch.full_like(arguments[name], value)}
            with seqfuse.override_settings(check="1"), pytest.raises(ValueError, match=f"^{name}: got "):
                run(bad)
            if device == "cuda":
                run(bad)
        if device == "cuda":
            check(arguments)


class TestSizes:
    @pytest.mark.parametrize("name", ["mask", "bias"])
    @pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "heads", "queries"])
    def test_a_mask_or_bias_whose_offsets_pass_32_bits(self, device, name, axis):
        require_memory(device, gib=9)
        arguments = Case(20, 64, device=device, sequences=3, deterministic=True, **{name: "bhqk"}).arguments()
        stride = (2**32 // (arguments[name].shape[axis] - 1) // 64 + 1) * 64
        assert_same_results(run(arguments | {name: with_huge_stride(arguments[name], axis, stride)}), run(arguments))

    @pytest.mark.parametrize("cache", [{"cache_rows": True}, {"page_size": 32}], ids=["cache_rows", "pages"])
    @pytest.mark.parametrize("queries", [3, 70], ids=["decode", "prefill"])
    def test_a_cache_whose_offsets_pass_32_bits(self, device, cache, queries):
        require_memory(device, gib=11)
        arguments = Case(queries, 64, 128, device=device, sequences=4, limits="key_lengths", **cache).arguments()
        stride = (5 * 2**30 // (len(arguments["k"]) - 1) // 64) * 64
        k, v = with_huge_stride(torch.stack([arguments["k"], arguments["v"]]), 1, stride)
        assert_same_results(run(arguments | {"k": k, "v": v}), run(arguments))

    def test_80000_packed_sequences(self, device):
        length, size = (16, 64) if device == "cuda" else (2, 8)
        arguments = Case(length, length, size, torch.float16, device, 1000, 1, 1, causal=True).arguments()
        boundaries = torch.arange(80_001, device=device, dtype=torch.int32) * length
        packed = all_changed(arguments, lambda x: x.repeat(80, 1, 1, 1).flatten(0, 1)[None])
        results = run(packed | {"cu_seqlens_q": boundaries, "cu_seqlens_k": boundaries})
        references = references_of(arguments)
        for copy in (0, 65, 79):
            judge(
                {name: x.view(80, *references[0][name].shape)[copy] for name, x in results.items()},
                arguments,
                references,
            )

    @pytest.mark.parametrize(("sequences", "heads"), [(65537, 1), (1, 65537)])
    def test_more_than_65535_items_or_heads_with_options(self, device, sequences, heads):
        options = {"bias": "bh1k", "mask": "bhqk", "slopes": "sequences", "sinks": True, "dropout": 0.1}
        Case(
            2, 3, 8, torch.float16 if device == "cuda" else torch.float32, device, sequences, heads, heads, **options
        ).check()

    @pytest.mark.gpu
    @pytest.mark.large
    def test_a_bias_and_its_gradient_of_over_2_to_the_32_values(self, gpu_path):
        require_memory("cuda", gib=40)
        arguments = Case(8200, 8200, 64, device="cuda", sequences=1, heads=1, kv_heads=1).arguments()
        arguments = all_changed(arguments, lambda x: x.expand(1, -1, 65, -1))
        arguments["bias"] = torch.randn(1, 65, 8200, 8200, dtype=torch.bfloat16, device="cuda")
        results = run(arguments)

        def one_head(tensors, head):
            heads_first = ("lse", "bias", "dbias")
            picked = {name: x for name, x in tensors.items() if isinstance(x, torch.Tensor)}
            return {name: x.narrow(1 if name in heads_first else 2, head, 1) for name, x in picked.items()}

        for head in (31, 64):
            judge(one_head(results, head), one_head(arguments, head))

    @pytest.mark.gpu
    @pytest.mark.large
    @pytest.mark.parametrize("window", [None, (100_000, 0)], ids=["causal", "window"])
    def test_262144_tokens(self, gpu_path, window):
        """Only a sample of the queries has an upstream gradient, so the reference needs only their scores."""
        require_memory("cuda", gib=16)
        length = 262_144
        q, k, v, dout = torch.randn(4, 1, length, 1, 128, dtype=torch.bfloat16, device="cuda")
        rows = torch.cat([torch.arange(start, start + 96) for start in (4000, 65_500, 131_000, length - 96)]).cuda()
        sparse = torch.zeros_like(dout).index_copy_(1, rows, dout[:, rows])
        results = run({"q": q, "k": k, "v": v, "dout": sparse, "causal": True, "window": window})
        assert all(bool(each.isfinite().all()) for each in results.values())
        assert not results["dq"].index_fill(1, rows, 0).any()
        distance = rows[:, None] - torch.arange(length, device="cuda")
        mask = (distance >= 0) & (distance <= (window[0] if window else length))
        results |= {"out": results["out"][:, rows], "dq": results["dq"][:, rows], "lse": results["lse"][..., rows]}
        judge(results, {"q": q[:, rows], "k": k, "v": v, "dout": dout[:, rows], "mask": mask})


@pytest.mark.usefixtures("poison")
class TestValues:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "half"])
    @pytest.mark.parametrize("name", ["mask", "bias"])
    def test_fully_masked_rows(self, backend, dtype, name):
        arguments = Case(8, 8, 8, dtype, backend.device, sequences=8).arguments()
        mask = torch.zeros(8, 8, dtype=torch.bool, device=backend.device)
        mask[:4, :4] = True
        results = check(arguments | {name: mask if name == "mask" else mask.to(dtype).log()})
        assert not any(results[each][:, 4:].any() for each in ("out", "dq", "dk", "dv"))

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
    @pytest.mark.parametrize("hidden", [slice(0, 128), slice(256, None)], ids=["first-tiles", "last-tiles"])
    def test_the_lowest_finite_bias_on_whole_tiles(self, backend, dtype, hidden):
        arguments = Case(441 if backend.is_cuda else 30, 441, 64, dtype, backend.device, 1, 1, 1).arguments()
        arguments["bias"] = torch.zeros(1, 1, 1, 441, dtype=dtype, device=backend.device)
        arguments["bias"][..., hidden] = torch.finfo(dtype).min
        results = check(arguments)
        assert not results["dv"][:, hidden].any()

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
    def test_rows_with_the_lowest_finite_bias_throughout_spoil_nothing(self, backend, dtype):
        """That is how transformers masks a padded query. Its output means nothing, and gets no gradient."""
        arguments = Case(70, 150, 64, dtype, backend.device, 1, 2, 1, bias="11qk").arguments()
        arguments["bias"][:, :, :9], arguments["dout"][:, :9] = torch.finfo(dtype).min, 0
        results = run(arguments)
        assert all(bool(results[name].isfinite().all()) for name in results if name != "lse")
        real = changed(arguments, lambda x: x[:, 9:], ("q", "dout")) | {"bias": arguments["bias"][:, :, 9:]}
        judge(
            {"out": results["out"][:, 9:], "dq": results["dq"][:, 9:], "dk": results["dk"], "dv": results["dv"]}, real
        )

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
    @pytest.mark.parametrize(("keys", "bias"), [(150, None), (441, None), (441, -1e9)])
    def test_gradients_of_rows_with_a_very_low_bias_throughout(self, backend, keys, bias, dtype):
        """Their lse has lost the log of their sum. In 16 bits a GPU makes up for that only with the widest heads."""
        size = 264 if backend.is_cuda and dtype != torch.float32 else 32
        check(with_faint_rows(Case(70, keys, size, dtype, backend.device, 1, 2, 1, causal=True, bias="11qk"), bias))

    def test_an_all_false_mask(self, backend):
        arguments = Case(70, 150, device=backend.device, bias="1hqk", dlse=True).arguments()
        results = check(arguments | {"mask": torch.zeros(1, dtype=torch.bool, device=backend.device)})
        assert not any(value.any() for name, value in results.items() if name != "lse")

    @pytest.mark.parametrize(
        ("name", "factor", "options"),
        [
            ("bias", 300, {"bias": "bhqk"}),
            ("sinks", 50, {"sinks": True}),
            ("alibi_slopes", 500, {"slopes": "heads"}),
            ("alibi_slopes", -10, {"slopes": "heads"}),
            ("q", 1000, {"softcap": 3.0}),
            ("q", 1, {"softcap": 1e6}),
        ],
        ids=["bias", "sinks", "steep-alibi", "negative-alibi", "saturated-softcap", "idle-softcap"],
    )
    @pytest.mark.parametrize("queries", [2, 70], ids=["decode", "prefill"])
    def test_extreme_options(self, backend, queries, name, factor, options):
        arguments = Case(queries, 150, 32, device=backend.device, heads=8, **options).arguments()
        check(arguments | {name: arguments[name] * factor})

    @pytest.mark.parametrize("queries", [2, 70], ids=["decode", "prefill"])
    def test_sinks_of_any_size_beside_rows_that_see_nothing(self, backend, queries):
        arguments = Case(queries, 40, device=backend.device, sequences=4, causal=True, limits="key_lengths").arguments()
        check(arguments | {"sinks": torch.tensor([-torch.inf, -200, 1, 200], device=backend.device)})

    def test_a_loss_that_is_the_mean_of_lse(self, device):
        shape = (4, 2048, 16, 64) if device == "cuda" else (2, 40, 2, 64)
        q, k, v = (torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True) for _ in range(3))
        _, lse = seqfuse.attention(q, k, v, return_lse=True)
        lse.mean().backward()
        assert not v.grad.any()
        last = {"q": q[-1:, :, -2:], "k": k[-1:, :, -2:], "v": v[-1:, :, -2:]}
        last["dlse"] = torch.full_like(lse[-1:, -2:], 1 / lse.numel())
        judge({"dq": q.grad[-1:, :, -2:], "dk": k.grad[-1:, :, -2:]}, last)


@pytest.mark.usefixtures("poison")
class TestSplits:
    @pytest.mark.parametrize("band", [{"window": 30}, {"chunk": 48}], ids=["window", "chunk"])
    def test_prefill_in_pieces_and_then_steps(self, device, band):
        def in_pieces(q, k, v, **options):
            spans = [(0, 70), (70, 146), (146, 149), (149, 150)]
            pieces = [seqfuse.attention(q[:, a:b], k[:, :b], v[:, :b], **options) for a, b in spans]
            return torch.cat([out for out, _ in pieces], dim=1), torch.cat([lse for _, lse in pieces], dim=2)

        arguments = Case(150, 150, 32, device=device, causal=True, slopes="heads", sinks=True, **band).arguments()
        judge(run(arguments, in_pieces), arguments)

    def test_two_halves_of_a_mask_merged_by_lse(self, device):
        def merged(attend):
            def both(mask, sinks, **options):
                pieces = [attend(mask=mask, sinks=sinks, **options), attend(mask=~mask, **options)]
                lses = torch.stack([lse for _, lse in pieces])
                weights = lses.softmax(dim=0).transpose(2, 3)[..., None]
                out = (torch.stack([out for out, _ in pieces]) * weights).sum(0)
                return out.to(options["q"].dtype), lses.logsumexp(dim=0)

            return both

        arguments = Case(50, 100, 32, device=device, mask="bhqk", bias="1hqk", sinks=True).arguments()
        whole = references_of({name: value for name, value in arguments.items() if name != "mask"})[0]
        judge(run(arguments, merged(seqfuse.attention)), arguments, (whole, references_of(arguments, merged)[1]))

    @pytest.mark.parametrize("queries", [1, 4, 200], ids=["decode", "decode4", "prefill"])
    @pytest.mark.parametrize("head_size", [64, 128])
    def test_batch_invariant_bits(self, device, queries, head_size):
        sequences, keys = (70, 3000) if device == "cuda" else (3, 1100 if queries < 9 else 200)
        q = torch.randn(sequences, queries, 4, head_size, dtype=torch.bfloat16, device=device)
        k, v = torch.randn(2, sequences, keys, 1, head_size, dtype=torch.bfloat16, device=device)
        lengths = torch.randint(keys // 2, keys, (sequences,), device=device)
        options = {"causal": True, "batch_invariant": True, "return_lse": True}
        together = seqfuse.attention(q, k, v, key_lengths=lengths, **options)
        for items in (slice(0, 1), slice(-2, None)):
            apart = seqfuse.attention(q[items], k[items], v[items], key_lengths=lengths[items], **options)
            for name, actual, expected in zip(("out", "lse"), apart, together, strict=True):
                assert_same_bits(actual, expected[items], name)


class TestSameBits:
    @each_family
    def test_repeated_runs(self, device, case):
        if device == "cuda":
            case = case.but(queries=case.queries * (6 if case.queries > 4 else 1), keys=case.keys * 6, heads=16)
        arguments = case.but(device=device, deterministic=True).arguments()
        first = run(arguments)
        for _ in range(10 if device == "cuda" else 1):
            assert_same_results(run(arguments), first)

    @each_family
    def test_any_number_of_cpu_threads(self, case):
        arguments = case.arguments()
        assert_threads_change_no_bit(lambda: run(arguments))

    @each_family
    def test_a_graph_follows_its_index_tensors(self, gpu_path, case):
        arguments = case.but(device="cuda", deterministic=True).arguments()
        expected = run(arguments)
        captured = all_changed(arguments, torch.zeros_like)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = run(captured)
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                captured[name].copy_(value)
        graph.replay()
        assert_same_results(results, expected)


class TestErrors:
    @pytest.mark.parametrize(
        ("name", "value", "error"),
        [
            ("window", 2.5, TypeError),
            ("window", True, TypeError),
            ("window", (1, 2, 3), TypeError),
            ("window", (4, None), TypeError),
            ("window", "wide", TypeError),
            ("chunk", -1, ValueError),
            ("chunk", 1.5, TypeError),
            ("softcap", -1.0, ValueError),
            ("softcap", float("inf"), ValueError),
            ("dropout", 1.0, ValueError),
            ("dropout", -0.1, ValueError),
            ("dropout", float("nan"), ValueError),
            ("dropout", "half", TypeError),
            ("splits", -1, ValueError),
            ("top_left", "yes", TypeError),
        ],
    )
    def test_a_bad_number(self, name, value, error):
        with seqfuse.record_calls() as calls, pytest.raises(error, match=f"^{name}: got .*, expected "):
            run(Case(5, 7).arguments() | {name: value})
        assert calls == []

    @pytest.mark.parametrize(
        "change",
        [lambda x: x.double(), lambda x: x.repeat_interleave(2, 0), lambda x: x[(None,) * 4], torch.Tensor.tolist],
        ids=["dtype", "size", "rank", "list"],
    )
    @pytest.mark.parametrize("name", ["bias", "sinks", "mask", "alibi_slopes", "dropout_seed", *INDICES[1:]])
    def test_a_bad_tensor(self, name, change):
        place = {"cache_rows": {"cache_rows": True}, "page_table": {"page_size": 4}}.get(name, {"packed": "qk"})
        case = Case(5, 8, bias="1hqk", sinks=True, mask="11qk", slopes="heads", dropout=0.1, limits=ALL_LIMITS, **place)
        arguments = case.arguments()
        arguments[name] = change(arguments[name])
        with (
            seqfuse.record_calls() as calls,
            pytest.raises((TypeError, ValueError), match=f"^{name}: got .*, expected "),
        ):
            run(arguments)
        assert calls == []

    def test_packed_sequences_in_a_batch_of_two(self):
        arguments = Case(5, 7).arguments()
        with pytest.raises(ValueError, match=r"^q: got shape \(2, 5, 4, 64\), expected \(batch=1, "):
            run(arguments | dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 2, 5])))

    def test_two_kinds_of_cache(self):
        with pytest.raises(ValueError, match="^cache_rows: got it with page_table"):
            run(Case(5, 8, page_size=4).arguments() | {"cache_rows": torch.tensor([0, 1])})

    def test_gradients_that_do_not_exist(self):
        arguments = Case(5, 8, cache_rows=True, slopes="heads").arguments()
        out = run(arguments | {"q": arguments["q"].requires_grad_()})["out"]
        with pytest.raises(NotImplementedError, match="no gradient with cache_rows or page_table"):
            out.sum().backward()
        with pytest.raises(NotImplementedError, match="^alibi_slopes: got a tensor that requires grad"):
            run(arguments | {"alibi_slopes": arguments["alibi_slopes"].requires_grad_()})
