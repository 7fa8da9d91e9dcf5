"""The gated delta rule and SSD as Python callers meet them: other array libraries, autograd, and errors."""

import numpy
import pytest
import torch
import torch.utils.checkpoint

import seqfuse
from helpers import all_changed, assert_same_bits, changed, on_device
from matrix_scan_cases import BF16, DELTA_RULE, F16, F32, SSD, both_scans


@pytest.mark.parametrize("library", ["numpy", "jax.numpy"])
@pytest.mark.parametrize(
    ("scan", "function"),
    [(DELTA_RULE, seqfuse.gated_delta_rule), (DELTA_RULE, seqfuse.gated_delta_rule_step), (SSD, seqfuse.ssd)],
    ids=["delta_rule", "step", "ssd"],
)
def test_other_libraries(scan, function, library):
    module = pytest.importorskip(library)
    inputs = scan.inputs("cpu", dtype=F16, lengths=[9, 61])
    arrays = all_changed(inputs, lambda each: module.asarray(each.numpy()))
    for actual, expected in zip(function(**arrays), function(**inputs), strict=True):
        assert isinstance(actual, module.ndarray)
        assert_same_bits(torch.tensor(numpy.asarray(actual)), expected)


@both_scans
def test_negative_strides(scan):
    inputs = scan.inputs("cpu", dtype=F32)
    flipped = all_changed(inputs, lambda each: numpy.flip(numpy.flip(each.numpy()).copy()))
    for actual, expected in zip(scan.function(**flipped), scan.function(**inputs), strict=True):
        assert_same_bits(torch.from_numpy(actual), expected)


@both_scans
def test_calls_name_their_kernels(backend, scan):
    inputs = scan.inputs(backend.device)
    with seqfuse.record_calls() as calls:
        scan.run(inputs, scan.upstream(inputs))
    assert [call.op for call in calls] == [f"{scan.name}_forward", f"{scan.name}_backward"]
    for call in calls:
        assert call.kernel.startswith("sf_")
        assert backend.is_cuda or call.kernel.endswith(backend.name)
        assert min(call.flops, call.bytes) > 0


@both_scans
def test_autocast_casts_vectors_and_leaves_gates_and_states(device, scan):
    inputs = changed(scan.inputs(device), torch.Tensor.float)
    cast = changed(inputs, torch.Tensor.bfloat16, [name for name in scan.by_token if inputs[name].ndim == 4])
    upstream = scan.upstream(cast)
    with torch.autocast(device, BF16):
        actual = scan.run(inputs, upstream)
    for name, expected in scan.run(cast, upstream).items():
        assert_same_bits(actual[name], expected if name == "out" else expected.float(), name)


@both_scans
def test_activation_checkpointing(device, scan):
    def recomputed(**inputs):
        return torch.utils.checkpoint.checkpoint(scan.function, use_reentrant=False, **inputs)

    scan.check(scan.inputs(device), function=recomputed)


@both_scans
def test_outputs_may_be_changed_in_place(device, scan):
    scan.check(
        scan.inputs(device), function=lambda **inputs: tuple(each.neg_().neg_() for each in scan.function(**inputs))
    )


@both_scans
def test_a_graph_may_be_run_backward_twice_for_any_one_input(device, scan):
    inputs = scan.inputs(device)
    upstream = scan.upstream(inputs)
    expected, name = scan.run(inputs, upstream), scan.by_token[1]
    outputs = scan.function(**inputs | {name: inputs[name].requires_grad_()})
    for _ in range(2):
        (gradient,) = torch.autograd.grad(outputs, inputs[name], list(upstream.values()), retain_graph=True)
        assert_same_bits(gradient, expected[f"d{name}"])


@pytest.mark.gpu
@both_scans
def test_cuda_graph_replay_sees_new_values_and_boundaries(scan):
    inputs = scan.inputs("cuda", length=200, lengths=[172, 28])
    scan.function(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = scan.function(**inputs)
    inputs[scan.by_token[0]].normal_()
    inputs["cu_seqlens"][1] = 37
    graph.replay()
    for actual, expected in zip(captured, scan.function(**inputs), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.gpu
@both_scans
def test_it_runs_on_the_tensors_device(scan):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    scan.check(on_device(scan.inputs("cuda"), "cuda:1"))
    assert torch.cuda.current_device() == 0


def boundaries(*values):
    return lambda each: each.new_tensor(values)


SHARED_ERRORS = [
    ("initial_state", lambda each: each[:1], ValueError, "initial_state: got shape"),
    ("initial_state", lambda each: each.bfloat16(), ValueError, "initial_state: got dtype"),
    ("initial_state", lambda each: each.mT, ValueError, "initial_state: got shape"),
    ("dt_bias", lambda each: each[:3], ValueError, "dt_bias: got shape"),
    ("dt_bias", lambda each: each.cpu().numpy(), TypeError, "dt_bias: got numpy.ndarray"),
    ("cu_seqlens", lambda each: each.float(), ValueError, "cu_seqlens: got dtype"),
    ("cu_seqlens", lambda each: each[None], ValueError, "cu_seqlens: got shape"),
    ("cu_seqlens", lambda each: each[:0], ValueError, "cu_seqlens: got no entries"),
    ("cu_seqlens", lambda each: each.tolist(), TypeError, "cu_seqlens: got list"),
    ("cu_seqlens", boundaries(1, 9, 70), ValueError, "cu_seqlens: got "),
    ("cu_seqlens", boundaries(0, 9, 8), ValueError, "cu_seqlens: got "),
    ("cu_seqlens", boundaries(0, 9, 71), ValueError, "cu_seqlens: got "),
]
DELTA_RULE_ERRORS = [
    ("q", lambda each: each[0], ValueError, "q: got shape"),
    ("q", lambda each: each.double(), ValueError, "q: got dtype"),
    ("q", lambda each: each.expand(2, -1, -1, -1), ValueError, "q: got batch 2"),
    ("q", lambda each: each.repeat(1, 1, 1, 17), NotImplementedError, "q: got key size 272"),
    ("q", lambda each: None, TypeError, "q: got NoneType"),
    ("k", lambda each: each.half(), ValueError, "k: got dtype"),
    ("k", lambda each: each[:, :, :1], ValueError, "k: got shape"),
    ("v", lambda each: each[:, :, :3], ValueError, "v: got 3 heads"),
    ("v", lambda each: each[0], ValueError, "v: got shape"),
    ("v", lambda each: each.repeat(1, 1, 1, 17), NotImplementedError, "v: got value size 544"),
    ("v", lambda each: None, TypeError, "v: got NoneType"),
    ("g", lambda each: each.mT, ValueError, "g: got shape"),
    ("g", lambda each: None, ValueError, "g: got nothing"),
    ("beta", lambda each: each.long(), ValueError, "beta: got dtype"),
    ("beta", lambda each: None, ValueError, "beta: got nothing"),
    ("A_log", lambda each: None, ValueError, "A_log: got nothing"),
    ("scale", lambda each: torch.nan, ValueError, "scale: got "),
    ("scale", lambda each: "1", TypeError, "scale: got '1'"),
    ("beta_activation", lambda each: True, ValueError, "beta_activation: got True"),
]
SSD_ERRORS = [
    ("x", lambda each: each[0], ValueError, "x: got shape"),
    ("x", lambda each: each.double(), ValueError, "x: got dtype"),
    ("dt", lambda each: each[..., None], ValueError, "dt: got shape"),
    ("A", lambda each: each[:, None], ValueError, "A: got shape"),
    ("A", lambda each: None, ValueError, "A: got "),
    ("B", lambda each: each[:, :, 0], ValueError, "B: got shape"),
    ("B", lambda each: each[:, :, [0, 1, 1]], ValueError, "B: got 3 groups"),
    ("B", lambda each: each.repeat(1, 1, 1, 17), NotImplementedError, "B: got state size 272"),
    ("C", lambda each: each.float(), ValueError, "C: got dtype"),
    ("D", lambda each: each[:, None], ValueError, "D: got shape"),
    ("z", lambda each: each.flatten(2), ValueError, "z: got shape"),
    ("seq_idx", lambda each: torch.zeros(1, 70, dtype=torch.int64), ValueError, "seq_idx: got "),
    ("dt_limit", lambda each: (1.0, 0.5), ValueError, "dt_limit: got"),
    ("dt_limit", lambda each: (0.0, torch.nan), ValueError, "dt_limit: got"),
    ("dt_limit", lambda each: 0.5, ValueError, "dt_limit: got 0.5"),
]


@pytest.mark.parametrize(
    ("scan", "name", "change", "kind", "message"),
    [
        pytest.param(scan, *error, id=f"{scan.name}-{error[0]}-{index}")
        for scan, errors in ((DELTA_RULE, DELTA_RULE_ERRORS), (SSD, SSD_ERRORS))
        for index, error in enumerate(errors + SHARED_ERRORS)
    ],
)
def test_errors_name_the_argument(device, scan, name, change, kind, message):
    inputs = scan.inputs(device, lengths=[9, 61], sizes=(16, 32))
    with seqfuse.override_settings(check="1"), pytest.raises(kind, match=f"^{message}.*expected"):
        scan.function(**inputs | {name: change(inputs.get(name))})


@pytest.mark.gpu
@both_scans
def test_an_input_on_another_device(scan):
    inputs = scan.inputs("cuda")
    with pytest.raises(ValueError, match="^dt_bias: got device"):
        scan.function(**inputs | {"dt_bias": inputs["dt_bias"].cpu()})
