"""`seqfuse trace` and seqfuse.trace() on running programs."""

import contextlib
import importlib
import inspect
import json
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import seqfuse
from helpers import randn
from seqfuse.cli import main
from seqfuse.cli.bench.timing import Ceilings
from seqfuse.reference import gated_delta_rule, selective_scan, selective_state_update, ssd


def traced(function, *arguments, **options):
    with seqfuse.trace() as trace:
        function(*arguments, **options)
    return trace


def kinds(trace):
    """Each site as "op form-or-provider calls", with a star if it is a backward pass."""
    return sorted(f"{s.op}{'*' * s.backward} {s.provider or s.form} {s.calls}" for s in trace.sites)


def qkv(device, *shape):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return [randn(*shape or (2, 4, 48, 64), dtype=dtype, device=device).requires_grad_() for _ in range(3)]


def textbook(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def by_einsum(q, k, v):
    return torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v)


def by_hand(q, k, v):
    weights = (q @ k.mT).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def with_a_sink(q, k, v):
    scores = torch.tanh(q @ k.mT)
    return torch.cat([scores, scores[..., :1]], -1).softmax(-1)[..., :-1] @ v


@pytest.mark.parametrize("function", [textbook, by_einsum, by_hand, with_a_sink])
def test_unfused_attention(device, function):
    inputs = qkv(device)
    trace = traced(lambda: [function(*inputs).sum().backward() for _ in range(2)])
    assert kinds(trace) == ["attention matmul_softmax_matmul 2", "attention* matmul_softmax_matmul 2"]
    assert not trace.fused
    site = next(site for site in trace.sites if not site.backward)
    assert (site.shapes["q"], site.shapes["scores"][:3]) == ((2, 4, 48, 64), (2, 4, 48))
    assert (site.dtype, site.clock) == (("bfloat16", "device") if device == "cuda" else ("float32", "host"))
    assert (site.location.partition(":")[0], site.location.split()[-1]) == (__file__, function.__name__)
    assert 0 < site.share < sum(each.share for each in trace.sites) <= 1
    assert "seqfuse.attention" in site.fix in " ".join(str(trace).split())


def test_our_attention(device):
    inputs = qkv(device)
    with seqfuse.trace() as trace:
        kernel = seqfuse.explain("attention", *inputs, layout="bhsd").kernel
        checkpoint(seqfuse.attention, *inputs, layout="bhsd", use_reentrant=False).sum().backward()
    assert trace.fused
    assert sum(site.calls for site in trace.sites if not site.backward) == 2
    assert [site.calls for site in trace.sites if site.backward] == [1]
    site = next(site for site in trace.sites if not site.backward)
    assert (site.provider, site.kernels[0], site.warnings) == ("seqfuse", kernel, [])
    assert site.shapes == dict.fromkeys("qkv", (2, 4, 48, 64))
    assert site.clock == ("device" if device == "cuda" else "host")


@pytest.mark.parametrize(
    ("backend", "device", "provider"),
    [
        (SDPBackend.FLASH_ATTENTION, "cpu", "torch"),
        pytest.param(SDPBackend.FLASH_ATTENTION, "cuda", "torch", marks=pytest.mark.gpu),
        pytest.param(SDPBackend.EFFICIENT_ATTENTION, "cuda", "torch", marks=pytest.mark.gpu),
        pytest.param(SDPBackend.CUDNN_ATTENTION, "cuda", "cudnn", marks=pytest.mark.gpu),
    ],
)
def test_pytorchs_fused_attention(backend, device, provider):
    with sdpa_kernel(backend):
        trace = traced(lambda: sdpa(*qkv(device)).sum().backward())
    assert kinds(trace) == [f"attention {provider} 1", f"attention* {provider} 1"]


def test_why_pytorch_took_its_math_back_end(device):
    q, k, v = qkv(device)
    with seqfuse.trace() as trace:
        sdpa(q[0], k[0], v[0])
        sdpa(q, k.mT.contiguous().mT, v)
        sdpa(q.double(), k.double(), v.double()) if device == "cuda" else sdpa(q, k, v, dropout_p=0.1)
        with sdpa_kernel(SDPBackend.MATH):
            sdpa(q, k, v)
    causes = "3 axes", "not contiguous", "float64" if device == "cuda" else "dropout", "switched off"
    sites = sorted(trace.sites, key=lambda site: site.location)
    assert [(site.form, cause in site.reason) for site, cause in zip(sites, causes, strict=True)] == [
        ("sdpa_math", True)
    ] * 4


def test_tracing_leaves_pytorchs_own_fast_path_alone(device):
    layer, x = nn.MultiheadAttention(64, 2, batch_first=True, device=device).eval(), randn(2, 20, 64, device=device)
    with torch.no_grad():
        (site,) = traced(layer, x, x, x).sites
    assert (site.fused, site.shapes["scores"]) == (False, (2, 2, 20, 20))  # the slow path's scores have three axes


def test_copies_and_swapped_axes(device):
    def warnings(function):
        (site,) = traced(function).sites
        return [(hint.kind, hint.message) for hint in site.warnings]

    q, k, v = qkv(device, 1, 200, 4, 64)
    heads_first = [each.transpose(1, 2) for each in (q, k, v)]
    assert warnings(lambda: sdpa(*heads_first)) == warnings(lambda: seqfuse.attention(q, k, v)) == []
    swapped = [("swapped_axes", "it has 200 heads and a length of 4: are those two axes of its inputs swapped?")]
    assert warnings(lambda: sdpa(q, k, v)) == warnings(lambda: textbook(q, k, v)) == swapped
    assert warnings(lambda: seqfuse.attention(*heads_first)) == swapped

    ((kind, message),) = warnings(lambda: sdpa(*(each.contiguous() for each in heads_first)))
    assert (kind, message.startswith("3 tensors")) == ("copy", True)
    if device == "cuda":
        k = k.mT.contiguous().mT
    else:
        k = torch.frombuffer(bytearray(k.nbytes + 1), dtype=k.dtype, offset=1).view(k.shape)
    assert warnings(lambda: seqfuse.attention(q, k, v)) == [
        ("copy", "seqfuse copied k, whose layout the kernel cannot read")
    ]


def test_loops_and_steps(device):
    def r(*shape):
        return randn(*shape, device=device)

    scan = r(1, 32, 12), r(1, 32, 12).abs(), -r(32, 8).abs(), r(1, 8, 12), r(1, 8, 12)
    assert kinds(traced(selective_scan.selective_scan, *scan)) == ["selective_scan loop 1"]
    assert kinds(traced(seqfuse.selective_scan, *scan)) == ["selective_scan seqfuse 1"]
    assert kinds(traced(gated_delta_rule.gated_delta_rule, *r(3, 1, 12, 2, 16))) == ["delta_rule loop 1"]
    (site,) = traced(ssd.ssd, r(1, 12, 2, 8), r(1, 12, 2), r(2), r(1, 12, 1, 4), r(1, 12, 1, 4)).sites
    assert (site.shapes, "12 rounds" in site.reason) == ({"state": (1, 2, 8, 4)}, True)
    step = r(2, 8, 4), r(2, 8), r(2, 8), r(8, 4), r(2, 4), r(2, 4)
    assert kinds(traced(selective_state_update.selective_state_update, *step)) == ["selective_scan step 1"]


def test_what_only_looks_like_a_site(device):
    x, w = randn(12, 16, device=device), randn(16, 16, device=device)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(8))).to(device)
    with seqfuse.trace() as trace:
        (x @ w).softmax(-1).topk(2).values.sum(-1, keepdim=True) * x @ w  # a router and its expert
        model(x).softmax(-1) @ w  # a classifier
        (x @ w).log_softmax(-1) @ w
        state = x[0]
        for row in range(12):  # a plain recurrent network
            state = torch.tanh(state @ w * 2 + x[row])
        for row in range(12):  # rows on their own
            x[row] * 2 + x[row]
        for _ in range(12):  # a benchmark
            (x * x + x) @ w
        model(x).sum().backward()
        for parameter in model.parameters():  # an optimiser
            parameter.data.mul_(0.9).add_(parameter.grad).addcmul_(parameter.grad, parameter.grad)
    assert (trace.sites, trace.fused) == ([], False)


@pytest.mark.gpu
def test_a_cuda_graph():
    inputs, graph = [each.detach() for each in qkv("cuda")], torch.cuda.CUDAGraph()
    for context in (contextlib.nullcontext(), torch.cuda.graph(graph)):
        with context:
            textbook(*inputs), seqfuse.attention(*inputs, layout="bhsd")
    assert kinds(traced(graph.replay)) == ["attention matmul_softmax_matmul 1", "attention seqfuse 1"]


def test_compiling_is_not_running():
    q, k, v = (each.detach() for each in qkv("cpu"))
    assert kinds(traced(torch.compile(textbook, backend="eager"), q, k, v)) == ["attention matmul_softmax_matmul 1"]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the profiler follows one thread")
def test_another_thread():
    thread = threading.Thread(target=textbook, args=qkv("cpu"))
    (site,) = traced(lambda: (thread.start(), thread.join())).sites
    assert site.location.endswith("in textbook")


def test_there_is_one_profiler():
    with pytest.raises(ZeroDivisionError), seqfuse.trace():
        _ = 1 / 0
    assert sys.getprofile() is None
    with seqfuse.trace(), pytest.raises(RuntimeError, match="already running"), seqfuse.trace():
        pass
    with pytest.raises(RuntimeError, match="--from FILE"), seqfuse.trace(), torch.autograd.profiler.profile():
        pass
    assert traced(seqfuse.attention, *qkv("cpu")).fused


class TestTransformers:
    @pytest.fixture
    def transformers(self):
        return pytest.importorskip("transformers")

    def run(self, model, device):
        model = model.to(device, torch.bfloat16 if device == "cuda" else torch.float32).eval()
        with torch.no_grad():
            return traced(model, torch.randint(32, (2, 24), device=device), use_cache=False)

    def test_gpt2(self, transformers, device):
        importlib.import_module("seqfuse.integrations.transformers")
        found = {}
        for name in ("eager", "sdpa", "seqfuse"):
            sizes = {"n_layer": 2, "n_head": 2, "n_embd": 128, "vocab_size": 32, "bos_token_id": 0, "eos_token_id": 0}
            config = transformers.GPT2Config(**sizes, attn_implementation=name)
            (found[name],) = self.run(transformers.GPT2Model(config), device).sites
        assert {(site.op, site.calls) for site in found.values()} == {("attention", 2)}
        assert [site.fused for site in found.values()] == [False, True, True]
        assert found["eager"].location.endswith("in eager_attention_forward")
        assert (found["sdpa"].provider in ("torch", "cudnn"), found["seqfuse"].provider) == (True, "seqfuse")

    def test_mamba(self, transformers, device, monkeypatch, peers):
        # transformers binds its kernels at import, so each is set here.
        module = importlib.import_module("transformers.models.mamba.modeling_mamba")
        ours = importlib.import_module("mamba_ssm.ops.selective_scan_interface").selective_scan_fn
        model = module.MambaModel(transformers.MambaConfig(num_hidden_layers=2, hidden_size=32, vocab_size=32))

        monkeypatch.setattr(module, "mamba_selective_scan", inspect.unwrap(module.mamba_selective_scan))
        trace = self.run(model, device)
        assert (kinds(trace), trace.sites[0].shapes) == (["selective_scan loop 2"], {"state": (2, 64, 16)})
        assert "mamba_selective_scan" in trace.sites[0].location

        def fused(*arguments, use_mambapy, use_associative_scan, **options):
            return ours(*arguments, **options)

        monkeypatch.setattr(module, "mamba_selective_scan", fused)
        assert kinds(self.run(model, device)) == ["selective_scan seqfuse 2"]

    def test_the_chunked_fallbacks(self, transformers, device, monkeypatch):
        def fallback(model, name):
            return inspect.unwrap(
                getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)
            )

        q, k, v = randn(3, 1, 80, 2, 16, device=device)
        g, beta = -torch.rand(2, 1, 80, 2, device=device)
        chunked, step = (fallback("qwen3_next", f"torch_{form}_gated_delta_rule") for form in ("chunk", "recurrent"))
        assert kinds(traced(chunked, q, k, v, g, beta)) == ["delta_rule chunked 1"]
        assert kinds(traced(step, *(each[:, :1] for each in (q, k, v, g, beta)))) == ["delta_rule step 1"]
        assert kinds(traced(fallback("mamba2", "mamba2_chunk_scan"), q, -g, g[0, 0], k, v, 16)) == ["ssd chunked 1"]
        monkeypatch.setitem(chunked.__globals__, "is_torchdynamo_exporting", lambda: True)  # it then solves row by row
        assert kinds(traced(chunked, q, k, v, g, beta)) == ["delta_rule chunked 1"]


PROGRAM = """
import sys, torch, seqfuse, neighbour
print("running", __name__, sys.argv[1:])
q = torch.randn(1, 2, 16, 8)
if "fused" in sys.argv:
    seqfuse.attention(q, q, q)
if "unfused" in sys.argv:
    (q @ q.mT).softmax(-1) @ q
if "raise" in sys.argv:
    raise KeyError("its own")
sys.exit(3 if "exit" in sys.argv else None)
"""


class TestCommand:
    @pytest.fixture(autouse=True)
    def _program(self, tmp_path, monkeypatch):
        (tmp_path / "program.py").write_text(PROGRAM)
        (tmp_path / "neighbour.py").write_text("")
        monkeypatch.chdir(tmp_path)
        yield
        sys.modules.pop("neighbour", None)

    @pytest.mark.parametrize(
        ("words", "status", "fused", "exit_status"),
        [
            ("program.py unfused", 0, False, 0),
            ("--require-fused program.py fused --require-fused --html -m", 0, True, 0),
            ("--require-fused -m program fused", 0, True, 0),
            ("--require-fused program.py fused unfused", 1, False, 0),
            ("--require-fused program.py", 1, False, 0),
            ("program.py fused exit", 1, True, 3),
            ("program.py fused raise", 1, True, 1),
        ],
    )
    def test_verdicts(self, capsys, words, status, fused, exit_status):
        assert main(["trace", "--json", *words.split()]) == status
        output = capsys.readouterr()
        report = json.loads(output.out)
        assert (report["schema_version"], report["passed"], report["fused"]) == (1, status == 0, fused)
        assert report["source"]["exit_status"] == exit_status
        assert f"running __main__ {report['source']['arguments']}" in output.err
        assert ("KeyError: 'its own'" in output.err) == ("raise" in words)
        assert all("program.py:" in site["location"] for site in report["sites"])

    def test_a_flag_in_the_wrong_place_is_pointed_out(self, capsys):
        assert main(["trace", "program.py", "unfused", "--require-fused"]) == 0
        assert "went to the program and checked nothing" in capsys.readouterr().out

    def test_files(self, tmp_path, capsys, monkeypatch):
        monkeypatch.setattr(Ceilings, "both", lambda self: {"flops_per_second": 1e11, "bytes_per_second": 1e10})
        assert main(["trace", "--json", "r.json", "--html", "r.html", "program.py", "fused", "unfused"]) == 0
        assert "1 of 2 sites ran unfused" in capsys.readouterr().out
        assert len(json.loads((tmp_path / "r.json").read_text())["sites"]) == 2
        page = (tmp_path / "r.html").read_text()
        assert (page.count('class="timeline"'), page.count("<circle"), page.count('class="roof"')) == (2, 1, 1)

    @pytest.mark.parametrize(
        ("words", "flag"),
        [
            ("", "SCRIPT"),
            ("missing.py", "SCRIPT"),
            ("--from r.json program.py", "SCRIPT"),
            ("-m no.such.module", "-m"),
            ("--from missing.json", "--from"),
            ("--html program.py program.py", "--html"),
        ],
    )
    def test_bad_usage(self, capsys, words, flag):
        assert main(["trace", *words.split()]) == 2
        assert capsys.readouterr().err.startswith(f"seqfuse trace: {flag}: got ")
