"""`seqfuse trace --from`, on profiles as people save them. Those of a GPU or an NPU are made up here."""

import csv
import gzip
import html.parser
import io
import json
import tracemalloc

import hypothesis
import pytest
import torch
from hypothesis import strategies

import seqfuse
from seqfuse._tracing import chrome, files, json_stream
from seqfuse._tracing.events import ProfileError
from seqfuse._tracing.report import analyse
from seqfuse.cli import main


@pytest.fixture
def read(tmp_path, capsys):
    """Saves a profile and runs the command on it. Gives the JSON, or the message of a refusal."""

    def run(content, *flags, status=0):
        path = tmp_path / "profile"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        assert main(["trace", "--from", str(path), *flags, "--json"]) == status
        output = capsys.readouterr()
        run.text = output.err
        return output.err if status == 2 else json.loads(output.out)

    return run


def kinds(report):
    sites = report["sites"]
    return sorted(f"{s['op']}{'*' * s['backward']} {s['provider'] or s['form']} {s['calls']}" for s in sites)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A real profile of three attentions: by hand, PyTorch's and ours."""
    q, path = torch.randn(1, 2, 16, 8), tmp_path_factory.mktemp("saved") / "trace.json"
    with torch.autograd.profiler.profile(use_kineto=True, record_shapes=True) as profile, seqfuse.record_calls():
        (q @ q.mT).softmax(-1) @ q
        torch.nn.functional.scaled_dot_product_attention(q, q, q)
        seqfuse.attention(q, q, q)
        torch.ones(3).neg()
    profile.export_chrome_trace(str(path))
    return path.read_text()


SAVED = ["attention matmul_softmax_matmul 1", "attention seqfuse 1", "attention torch 1"]


def events_of(text):
    return json.loads(text)["traceEvents"]


def retitled(value):
    if isinstance(value, dict):
        return {key.upper(): retitled(each) for key, each in value.items()}
    return [retitled(each) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    "form",
    [
        lambda text: text,
        lambda text: gzip.compress(text.encode()),
        lambda text: gzip.compress(text[:999].encode()) + gzip.compress(text[999:].encode()),
        lambda text: json.dumps(events_of(text)),
        lambda text: json.dumps(events_of(text)[::-1], indent=4),
        lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(retitled(json.loads(text))),
        lambda text: text.lower(),
        lambda text: json.dumps([event | {"ts": str(event["ts"])} for event in events_of(text)]),
    ],
)
def test_forms_of_a_chrome_trace(read, saved, form, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 97)  # so that every kind of token is split somewhere
    report = read(form(saved), "--require-fused", status=1)
    assert (kinds(report), report["notes"], report["source"]["kind"]) == (SAVED, [], "chrome_trace")
    assert [site["shapes"]["q"] for site in report["sites"]] == [[1, 2, 16, 8]] * 3


def test_a_trace_that_was_cut_short(read, saved):
    end = saved.index("aten::neg")
    for cut in (saved[: end + extra] for extra in range(0, 200, 13)):
        report = read(cut)
        assert (kinds(report), "cut short" in report["notes"][0]) == (SAVED, True)
    report = read(gzip.compress(saved.encode(), 0)[: end + 100])
    assert (kinds(report), "cut short" in read.text) == (SAVED, True)


def kernels(*names, launched=False):
    """A GPU's trace with no operators, as of a CUDA graph."""
    events = [
        {
            "ph": "X",
            "cat": "kernel",
            "name": name,
            "pid": 0,
            "tid": 7,
            "ts": 10 * n,
            "dur": 5,
            "args": {"correlation": 1},
        }
        for n, name in enumerate(names)
    ]
    launch = {"ph": "X", "cat": "cuda_runtime", "name": "cudaGraphLaunch", "pid": 9, "tid": 9, "ts": 0, "dur": 1}
    return json.dumps(events + [launch | {"args": {"correlation": 1}}] * launched)


GEMM = "nvjet_sm90_tst_64x64_64x13_2x1_v_bz_TNT"
SOFTMAX = "void (anonymous namespace)::softmax_warp_forward<c10::BFloat16, c10::BFloat16, float, 8, {}, false>(int)"
MUL = (
    "void at::native::elementwise_kernel<128, 2, at::native::BinaryFunctor<float, binary_internal::MulFunctor<float>>>"
)
ADD = "void at::native::vectorized_elementwise_kernel<8, at::native::CUDAFunctor_add<float>>"
FLA = ["chunk_scaled_dot_kkt_fwd_kernel", "recompute_w_u_fwd_kernel", "chunk_gated_delta_rule_fwd_kernel_h_blockdim64"]


@pytest.mark.parametrize("launched", [False, True])
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([GEMM, MUL, SOFTMAX.format("false"), GEMM], ["attention matmul_softmax_matmul 1"]),
        ([GEMM, SOFTMAX.format("true"), GEMM], []),
        ([GEMM, SOFTMAX.format("false"), "void at::native::sbtopk::gatherTopK<float>", GEMM], []),
        ([MUL, ADD, GEMM] * 20, ["selective_scan loop 1"]),
        ([MUL, ADD] * 20, []),
        (["void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64>>"] * 2, ["attention torch 2"]),
        (["void flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64>>"], ["attention flash-attn 1"]),
        (["void cutlass::device_kernel<flash::FlashAttnBwdSm90<int>>"], ["attention* flash-attn 1"]),
        (["cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16"], ["attention cudnn 1"]),
        (["triton_poi_fused__scaled_dot_product_flash_attention_clone_0"], []),
        (["void selective_scan_fwd_kernel<Selective_Scan_fwd_kernel_traits<32>>"], ["selective_scan mamba-ssm 1"]),
        (["_chunk_cumsum_fwd_kernel", "_chunk_state_fwd_kernel", "_chunk_scan_fwd_kernel"], ["ssd mamba-ssm 1"]),
        (FLA * 3, ["delta_rule fla 3"]),
        (["sf_norm_forward_bf16_plain", "sf_chunk_ssd_outputs_bf16_k64_sm90"], ["ssd seqfuse 1"]),
    ],
)
def test_kernels_alone(read, names, expected, launched):
    assert kinds(read(kernels(*names, launched=launched))) == expected


def test_kernels_belong_to_the_operators_that_launched_them(read):
    events = []
    for n, (name, dims, duration) in enumerate(
        [
            ("aten::matmul", [[2, 4, 8, 16], [2, 4, 16, 8]], 10),
            ("aten::softmax", [[2, 4, 8, 8], []], 20),
            ("aten::matmul", [[2, 4, 8, 8], [2, 4, 8, 16]], 30),
            ("aten::linear", [[64, 16], [16, 16]], 40),
        ]
    ):
        host, link = {"ph": "X", "pid": 5, "tid": 5}, {"args": {"correlation": n}}
        inputs = {"Input Dims": dims, "Input type": ["c10::Half", "c10::Half"]}
        events += [
            host | {"cat": "cpu_op", "name": name, "ts": 10 * n, "dur": 9, "args": inputs},
            host | link | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": 10 * n + 1, "dur": 2},
            link | {"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": 900 + 50 * n, "dur": duration},
        ]
    (site,) = read(json.dumps(events))["sites"]
    assert (site["clock"], site["dtype"], site["fused"]) == ("device", "float16", False)
    assert (site["seconds"], site["share"]) == pytest.approx((60e-6, 0.6))


@pytest.mark.parametrize(("region", "found"), [("Torch-Compiled Region: 0/0", 1), ("forward", 0)])
def test_a_compiled_graph_on_a_cpu_hides_its_softmax(read, region, found):
    host = {"ph": "X", "cat": "cpu_op", "pid": 1, "tid": 1}
    events = [host | {"name": region, "ts": 0, "dur": 99}]
    for start, dims in ((10, [[8, 32, 16], [8, 16, 40]]), (50, [[8, 32, 40], [8, 40, 16]])):
        events.append(host | {"name": "aten::bmm", "ts": start, "dur": 9, "args": {"Input Dims": dims}})
    assert kinds(read(json.dumps(events))) == ["attention matmul_softmax_matmul 1"] * found


# An NPU's kernels: name, type, microseconds, input shapes.
NPU = [
    ("aclnnAddmm_MatMulCommon_MatMulV2", "MatMulV2", 25.5, "256,512;512,512"),
    ("aclnnMatmul_BatchMatMulNd_BatchMatMulV2", "BatchMatMulV2", 1200.25, "2,8,128,64;2,8,64,128"),
    ("aclnnSoftmax_CastAiCore_Cast", "Cast", 4.25, "2,8,128,128"),
    ("aclnnSoftmax_SoftmaxAiCore_SoftmaxV2", "SoftmaxV2", 200, "2,8,128,128"),
    ("aclnnMatmul_BatchMatMulNd_BatchMatMulV2", "BatchMatMulV2", 95.5, "2,8,128,128;2,8,128,64"),
    ("aclnnFlashAttentionScore_FlashAttentionScore_FlashAttentionScore", "FlashAttentionScore", 74.5, "2,8,128,64;;"),
    (
        "aclnnFlashAttentionScoreGrad_FlashAttentionScoreGrad_FlashAttentionScoreGrad",
        "FlashAttentionScoreGrad",
        400,
        "",
    ),
]
NPU_SITES = ["attention ascend 1", "attention matmul_softmax_matmul 1", "attention* ascend 1"]
HEADERS = {
    "kernel_details": "Device_id,Name,Type,Accelerator Core,Start Time(us),Duration(us)",
    "op_summary": "Device_id,Op Name,OP Type,Task Type,Task Start Time(us),Task Duration(us)",
}
EPOCH = 1792763502739232


def table(kind="kernel_details", number=str, **dialect):
    text = io.StringIO()
    rows = [
        [
            0,
            name,
            op,
            "AI_CORE",
            number(EPOCH + 2000 * n + 0.5) + "\t",
            number(duration),
            f'"{shapes}"',
            "DT_BF16;DT_BF16",
        ]
        for n, (name, op, duration, shapes) in enumerate(NPU)
    ]
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(
        [[*HEADERS[kind].split(","), "Input Shapes", "Input Data Types"], *rows]
    )
    return text.getvalue()


def assert_npu_sites(report):
    assert kinds(report) == NPU_SITES
    site = report["sites"][0]
    assert (site["seconds"], site["share"]) == pytest.approx((1500e-6, 0.75))
    assert (site["shapes"], site["dtype"]) == ({"q": [2, 8, 128, 64], "scores": [2, 8, 128, 128]}, "bfloat16")
    assert "npu_fusion_attention" in site["fix"]


@pytest.mark.parametrize("kind", HEADERS)
@pytest.mark.parametrize(
    "form",
    [
        lambda kind: table(kind),
        lambda kind: "\ufeff" + table(kind, lineterminator="\r\n"),
        lambda kind: table(kind, lineterminator="\r"),
        lambda kind: "sep=;\n" + table(kind, lambda value: str(value).replace(".", ","), delimiter=";"),
        lambda kind: table(kind, lambda value: f"{value:,.2f}", quoting=csv.QUOTE_ALL),
        lambda kind: table(kind, delimiter="\t").encode("utf-16"),
        lambda kind: table(kind).upper(),
        lambda kind: table(kind).lower().replace("(us)", " (us)"),
        lambda kind: "\n,,,\n" + table(kind, lineterminator="\n\n,,,,,,,\n"),
        lambda kind: table(kind, lambda value: str(value * 1000)).replace("(us)", "(ns)"),
        lambda kind: "".join([(lines := table(kind).splitlines(True))[0], *lines[:0:-1]]),
        lambda kind: gzip.compress(table(kind).encode()),
    ],
)
def test_forms_of_an_ascend_table(read, kind, form):
    assert_npu_sites(read(form(kind)))


def test_a_table_that_was_cut_short(read):
    report = read(table() + "0,aclnnMul,Mu")
    assert_npu_sites(report)
    assert "cut short" in report["notes"][0]


@pytest.mark.parametrize("with_operators", [False, True])
def test_an_ascend_trace_view(read, with_operators):
    events = [{"ph": "M", "name": "process_name", "pid": 8, "args": {"name": "Ascend Hardware"}}]
    operators = ["aten::addmm", "aten::matmul", "aten::to", "aten::softmax", "aten::matmul"]
    operators += ["npu::npu_fusion_attention", "npu::npu_fusion_attention_grad"]
    for n, (name, _, duration, shapes) in enumerate(NPU):
        device, host = (
            {"pid": 8, "tid": 2, "ts": f"{EPOCH + 2000 * n}.500"},
            {"pid": 1, "tid": 1, "ts": f"{EPOCH + n}.0"},
        )
        events.append(device | {"ph": "X", "name": name, "dur": duration, "args": {"Task Type": "AI_CORE"}})
        events.append(
            device | {"ph": "X", "name": "EVENT_WAIT", "dur": 999, "tid": 3, "args": {"Task Type": "EVENT_WAIT"}}
        )
        events.append(host | {"ph": "X", "name": f"AscendCL@{name}", "dur": 0.5, "pid": 4})
        if with_operators:
            inputs = {"Input Dims": shapes.replace(";", ";\r\n"), "Input type": "c10::BFloat16;\r\nc10::BFloat16"}
            events.append(host | {"ph": "X", "cat": "cpu_op", "name": operators[n], "dur": 1, "args": inputs})
            flow = {"name": "torch_to_npu", "cat": "async_npu", "id": EPOCH + n}
            events += [host | flow | {"ph": "s"}, device | flow | {"ph": "f"}]
    report = read(json.dumps(events))
    assert (kinds(report), report["sites"][0]["share"]) == (NPU_SITES, pytest.approx(0.75))
    if with_operators:
        assert_npu_sites(report)


EVENT = '{"ph": "X", "cat": "cpu_op", "name": "aten::add", "ts": 1, "dur": 1, "args": %s}'
REFUSALS = {
    "it is empty": " \n",
    "binary": b"\x89PNG\r\n\x1a\n\0\0",
    "a zip archive": b"PK\x03\x04",
    "gzip data is damaged": b"\x1f\x8b\x08" + bytes(7) + b"\xff" * 40,
    'no list of "traceEvents"': '{"schema_version": 1, "results": []}',
    "no events": "[1, 2, 3]",
    "cut short before its first event": '{"schemaVersion": 1, "devi',
    "not valid JSON: Expecting ',' delimiter on line 3": f"[{EVENT % 0},\n\n" + EVENT % '"a"b"' + f", {EVENT % 0}]",
    "too many digits": "[" + EVENT % ("9" * 5000) + "]",
    "nests deeper than 64 levels": "[" + EVENT % ("[" * 64 + "]" * 64) + "]",
    "deeper than 64": "[" * 1_000_000,
    "longer than 4 MiB": "[" + EVENT % f'"{"x" * (5 << 20)}"' + "]",
    "gap on line 1 is longer": gzip.compress(b"[" + b" " * (16 << 20), 1),
    "expected columns Name and Duration(us)": "OP Type,Count,Total Time(us)\nMatMul,3,4\n",
    "line 4: Duration(us): got 'fast', expected a time": table().replace("4.25", "fast"),
    "line 2: got 10 fields": table().replace('"""', ""),
    "line 2: got 2 fields": table().replace("\n", "\n0,x\n", 1),
    "unknown unit": table().replace("Duration(us)", "Duration(cycles)"),
    "no complete row": HEADERS["op_summary"],
    "a line of more than 128 KiB": table() + "x" * (1 << 18),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_its_cause(read, cause):
    assert cause in read(REFUSALS[cause], status=2)


def test_limits_are_exact_and_need_no_reading(read, tmp_path, capsys, monkeypatch):
    assert read("[" + EVENT % ("[" * 63 + '"' + "[" * 99 + '"' + "]" * 63) + "]")["sites"] == []
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    assert main(["trace", "--from", file.name]) == 2
    assert "more than 2,048 MiB" in capsys.readouterr().err
    monkeypatch.setattr(chrome, "MAX_EVENTS", 3)
    assert "more than 3 events" in read(kernels(*"abcd"), status=2)
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    assert "which is the limit" in read(gzip.compress(kernels(*"a" * 50).encode()), status=2)


def test_memory_does_not_follow_the_files_size(tmp_path, saved, monkeypatch):
    """A trace of 500 MB must be read in 1 GB. Parsing the whole of one takes five times its size."""
    monkeypatch.setattr(files, "_BLOCK", 1 << 14)
    events = [event for event in events_of(saved) if event.get("cat") == "cpu_op"]
    period = 2 * (max(event["ts"] for event in events) - min(event["ts"] for event in events))
    path = tmp_path / "long.json"
    path.write_text(json.dumps([event | {"ts": event["ts"] + n * period} for n in range(100) for event in events]))
    tracemalloc.start()
    try:
        trace = analyse(files.read_profile(path))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [site.calls for site in trace.sites] == [100] * 3
    assert peak < path.stat().st_size


JUNK = strategies.recursive(
    strategies.none()
    | strategies.booleans()
    | strategies.integers()
    | strategies.floats()
    | strategies.text(max_size=5),
    lambda inner: strategies.lists(inner, max_size=3),
    max_leaves=6,
)


@hypothesis.settings(max_examples=10)
@hypothesis.given(data=strategies.data())
def test_any_value_in_any_field(saved, tmp_path_factory, data):
    events = [event for event in events_of(saved) if event.get("cat") == "cpu_op"]
    for event in events[data.draw(strategies.integers(0, 4)) :: 5]:
        record = data.draw(strategies.sampled_from([event, event["args"]]))
        record[data.draw(strategies.sampled_from(sorted(record)))] = data.draw(JUNK)
    path = tmp_path_factory.getbasetemp() / "junk.json"
    path.write_text(json.dumps(events))
    assert main(["trace", "--from", str(path), "--json", f"{path}.out", "--html", f"{path}.html"]) == 0


@hypothesis.given(strategies.lists(JUNK, max_size=5), strategies.integers(1, 9))
def test_the_stream_agrees_with_json(values, size):
    text = json.dumps({"a": values, "b": 12345678901234567890, "traceEvents": values})
    stream = json_stream.EventStream(text[at : at + size] for at in range(0, len(text), size))
    assert json.dumps(list(stream)) == json.dumps(values)


def test_text_from_a_file_stays_text(read, tmp_path):
    hostile = '</title></svg><script>alert(1)</script><img src=x onerror="alert(1)">\x1b[2J\u202e\ud800'
    events = json.loads(kernels("flash_fwd_kernel " + hostile.replace("<", "&lt;"), GEMM, "softmax" + hostile, GEMM))
    frame = {"ph": "X", "cat": "python_function", "name": f"{hostile}.py(1): f", "pid": 1, "ts": 0, "dur": 9}
    inputs = {"Input Dims": [[1, 2, 3, 4]] * 3, "Input type": [hostile] * 3}
    operator = frame | {"cat": "cpu_op", "name": "aten::_flash_attention_forward" + hostile, "dur": 5, "args": inputs}
    report = read(json.dumps([*events, frame, operator]), "--html", str(tmp_path / "page.html"))
    assert f"{hostile}.py:1 in f" in [site["location"] for site in report["sites"]]
    assert read.text.replace("\n", "").isprintable()

    tags, attributes, text = set(), set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.add(tag), attributes.update(dict(pairs)))
    parser.handle_data = text.append
    parser.feed((tmp_path / "page.html").read_text())
    assert not tags & {"script", "img", "link", "a"}
    assert not attributes & {"src", "href", "onerror"}
    assert any("<script>alert(1)</script>" in each for each in text)


def test_reading_raises_one_kind_of_error(tmp_path):
    with pytest.raises(ProfileError, match="Is a directory"):
        files.read_profile(tmp_path)
