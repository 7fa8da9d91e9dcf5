"""Attention as a citizen of PyTorch: autograd, autocast, checkpointing, streams, graphs and errors."""

import concurrent.futures
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import seqfuse
from attention_cases import HEAD_SIZES, Problem
from helpers import assert_same_bits
from seqfuse import _native


def leaves(device="cpu"):
    return [each.requires_grad_() for each in Problem(9, 11, device=device).tensors()[:3]]


def spy_on(monkeypatch, name):
    """Returns a list that gains the arguments of each call to the native function."""
    calls, native = [], getattr(_native, name)
    monkeypatch.setattr(_native, name, lambda *arguments: calls.append(arguments) or native(*arguments))
    return calls


class TestAutograd:
    @pytest.mark.parametrize("which", range(3), ids=list("qkv"))
    def test_one_input_wants_a_gradient(self, device, which):
        problem = Problem(9, 11, device=device)
        *inputs, dout = tensors = problem.tensors()
        inputs[which].requires_grad_()
        seqfuse.attention(*inputs).backward(dout)
        problem.judge({"d" + "qkv"[which]: inputs[which].grad}, tensors)

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_activation_checkpointing(self, device, reentrant):
        def layer(q, k, v):
            return seqfuse.attention(q, k, v, causal=True, deterministic=True).tanh()

        plain, checkpointed = leaves(device), leaves(device)
        layer(*plain).sum().backward()
        with seqfuse.record_calls() as calls:
            checkpoint(layer, *checkpointed, use_reentrant=reentrant).sum().backward()
        assert [call.op for call in calls] == ["attention_forward", "attention_forward", "attention_backward"]
        for actual, expected in zip(checkpointed, plain, strict=True):
            assert_same_bits(actual.grad, expected.grad)

    def test_double_backward_raises(self, device):
        q, k, v = leaves(device)
        (expected,) = torch.autograd.grad(seqfuse.attention(q, k, v, deterministic=True).sum(), q)
        (dq,) = torch.autograd.grad(seqfuse.attention(q, k, v, deterministic=True).sum(), q, create_graph=True)
        assert_same_bits(dq, expected)
        with pytest.raises(NotImplementedError, match="attention: double backward"):
            torch.autograd.grad((dq**2).sum() + k.sum(), k)

    @pytest.mark.filterwarnings("ignore:.*torch.jit.script")
    def test_forward_mode_raises(self):
        q, k, v, tangent = Problem(3, 3).tensors()
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            seqfuse.attention(forward_ad.make_dual(q, tangent), k, v)

    def test_function_transforms_raise(self):
        q, k, v, _ = Problem(3, 3).tensors()
        with pytest.raises(NotImplementedError, match="torch.func"):
            torch.func.grad(lambda q: seqfuse.attention(q, k, v).sum())(q)
        with pytest.raises(ValueError, match="^q: "):
            torch.vmap(lambda q: seqfuse.attention(q, k, v))(q[None])

    def test_changing_a_saved_tensor_is_noticed(self):
        out = seqfuse.attention(*leaves())
        out.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()

    def test_the_output_is_freed_without_the_garbage_collector(self):
        out = weakref.ref(seqfuse.attention(*leaves()))
        assert out() is None

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_no_lse_without_a_backward_pass(self, monkeypatch, mode):
        inputs, calls = leaves(), spy_on(monkeypatch, "attention_forward")
        with mode():
            assert not seqfuse.attention(*inputs).requires_grad
        assert seqfuse.attention(*inputs).requires_grad
        assert [arguments[3] is None for arguments in calls] == [True, False]

    def test_torchs_deterministic_mode_is_passed_on(self, monkeypatch):
        calls = spy_on(monkeypatch, "attention_backward")
        loss = seqfuse.attention(*leaves()).sum()
        loss.backward(retain_graph=True)
        torch.use_deterministic_algorithms(True)
        try:
            loss.backward()
        finally:
            torch.use_deterministic_algorithms(False)
        assert [arguments[-1] for arguments in calls] == [False, True]

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
    def test_autocast(self, device, dtype):
        q, k, v = (each.detach().float().requires_grad_() for each in leaves(device))
        with torch.autocast(device, dtype):
            out = seqfuse.attention(q, k.half(), v)
        assert_same_bits(out, seqfuse.attention(q.to(dtype), k.half().to(dtype), v.to(dtype)))
        out.sum().backward()
        assert all(each.grad.dtype == torch.float32 and each.grad.any() for each in (q, k, v))

    @pytest.mark.filterwarnings("ignore")
    def test_inside_a_compiled_function(self):
        def layer(q, k, v):
            return seqfuse.attention(2 * q, k, v, causal=True) + 1

        eager, compiled = leaves(), leaves()
        layer(*eager).sum().backward()
        torch.compile(layer, backend="eager")(*compiled).sum().backward()
        for actual, expected in zip(compiled, eager, strict=True):
            assert_same_bits(actual.grad, expected.grad)


def test_calls_from_several_new_threads(device):
    problem = Problem(130, 130, device=device, causal=True)
    q, k, v, _ = problem.tensors()
    expected = seqfuse.attention(q, k, v)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for out in pool.map(lambda _: seqfuse.attention(q, k, v), range(16)):
            assert_same_bits(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
class TestStreams:
    def test_a_side_stream(self, causal):
        problem = Problem(300, 300, device="cuda", causal=causal)
        tensors = problem.tensors()
        expected = problem.run(*tensors, deterministic=True)
        stream = torch.cuda.Stream()
        for _ in range(2):  # the first pass fills the stream's pool, since allocating would wait for the GPU
            late = [torch.full_like(each, torch.nan) for each in tensors]
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)  # a kernel on any other stream would run now, and read NaN
                results = problem.run(*map(torch.Tensor.copy_, late, tensors), deterministic=True)
            torch.cuda.synchronize()
            for name in expected:
                assert_same_bits(results[name], expected[name], name)
            del results

    def test_two_streams_at_once(self, causal):
        problem = Problem(1500, 1500, 128, device="cuda", heads=6, causal=causal)
        tensors = problem.tensors()
        expected = problem.run(*tensors, deterministic=True)
        torch.cuda.synchronize()
        results = []
        for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
            with torch.cuda.stream(stream):
                if len(results) < 2:
                    torch.cuda._sleep(20_000_000)  # holds both queues until they are full
                results.append(problem.run(*tensors, deterministic=True))
        torch.cuda.synchronize()
        for each in results:
            for name in expected:
                assert_same_bits(each[name], expected[name], name)

    @pytest.mark.parametrize("head_size", HEAD_SIZES)
    @pytest.mark.parametrize("deterministic", [False, True], ids=["any-order", "deterministic"])
    def test_graph_replay(self, causal, head_size, deterministic):
        problem = Problem(600, 600, head_size, device="cuda", batch=3, heads=16, kv_heads=4, causal=causal)
        tensors = problem.tensors()
        problem.run(*tensors, deterministic=deterministic)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = problem.run(*tensors, deterministic=deterministic)
        for _ in range(2):
            for each in tensors:
                each.normal_()
            graph.replay()
            problem.judge(results, tensors)

    def test_tensors_on_another_gpu(self, causal):
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        Problem(130, 130, device="cuda:1", causal=causal).check()
        assert torch.cuda.current_device() == 0


class TestErrors:
    @pytest.mark.parametrize("requires_grad", [False, True], ids=["inference", "training"])
    @pytest.mark.parametrize(
        ("name", "change", "message"),
        [
            ("q", lambda q: q[0], r"got shape \(9, 2, 64\), expected \(batch, queries, heads, head_size\)"),
            ("q", lambda q: q.sum(), r"got shape \(\), expected \(batch, queries, heads, head_size\)"),
            ("q", lambda q: q.double(), "got dtype float64, expected bfloat16, float16 or float32"),
            ("q", lambda q: q.int(), "got dtype int32, expected bfloat16, float16 or float32"),
            ("q", lambda q: q[:, :, :0], "got 0 heads, expected at least 1"),
            ("q", lambda q: q[..., :0], "got head size 0, expected 1 to 512"),
            (
                "k",
                lambda k: k[None],
                r"got shape \(1, 2, 11, 2, 64\), expected \(batch=2, keys, kv_heads, head_size=64",
            ),
            ("k", lambda k: k[:1], r"got shape \(1, 11, 2, 64\), expected \(batch=2, "),
            ("k", lambda k: k[..., :32], r"got shape \(2, 11, 2, 32\), expected .*head_size=64"),
            ("k", lambda k: k.half(), "got dtype float16, expected bfloat16 like q"),
            ("k", lambda k: k.repeat(1, 1, 2, 1), "got 4 heads, expected a divisor of q's 2"),
            (
                "v",
                lambda v: v[:, :5],
                r"got shape \(2, 5, 2, 64\), expected \(batch=2, keys=11, kv_heads=2, value_size\)",
            ),
            ("v", lambda v: v.float(), "got dtype float32, expected bfloat16 like k"),
            ("v", lambda v: v.to("meta"), "got device meta, expected cpu or cuda"),
            ("v", lambda v: None, "got nothing, expected a tensor"),
        ],
    )
    def test_a_bad_tensor(self, device, requires_grad, name, change, message):
        inputs = {name: x.requires_grad_(requires_grad) for name, x in zip("qkv", leaves(device), strict=True)}
        with seqfuse.record_calls() as calls, pytest.raises(ValueError, match=f"^{name}: {message}"):
            seqfuse.attention(**inputs | {name: change(inputs[name])})
        assert calls == []

    def test_shapes_are_shown_in_the_callers_layout(self):
        q, k, v = leaves()
        with pytest.raises(ValueError, match=r"^q: .* expected \(batch, heads, queries, head_size\)"):
            seqfuse.attention(q[0], k, v, layout="bhsd")

    @pytest.mark.parametrize(
        ("name", "value", "error"),
        [
            ("layout", "sbhd", ValueError),
            ("scale", -1.0, ValueError),
            ("scale", float("nan"), ValueError),
            ("scale", float("inf"), ValueError),
            ("scale", "big", TypeError),
            ("causal", "yes", TypeError),
        ],
    )
    def test_a_bad_option(self, name, value, error):
        with pytest.raises(error, match=f"^{name}: got .*, expected "):
            seqfuse.attention(*leaves(), **{name: value})

    def test_a_head_size_over_512(self, device):
        with pytest.raises(NotImplementedError, match="^q: got head size 520, expected 1 to 512"):
            seqfuse.attention(*Problem(2, 33, 520, device=device).tensors()[:3])

    @pytest.mark.gpu
    def test_mixed_devices(self):
        q, k, v = leaves("cuda")
        with pytest.raises(ValueError, match="^k: got device cpu, expected cuda:0 like q"):
            seqfuse.attention(q, k.cpu(), v)
        with pytest.raises(ValueError, match="^v: got device cuda:0, expected cpu like k"):
            seqfuse.attention(q.cpu(), k.cpu(), v)
