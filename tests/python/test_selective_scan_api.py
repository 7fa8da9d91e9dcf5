"""The selective scan as Python callers meet it: other array libraries, autograd, mamba_ssm's names, and errors."""

import importlib
import inspect

import numpy
import pytest
import torch
import torch.utils.checkpoint

import seqfuse
from helpers import all_changed, assert_same_bits, changed, randn, run_with_gradients
from scan_cases import BY_TOKEN, check, scan_inputs, upstream_for
from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.ops.selective_scan import selective_scan_backward, selective_scan_forward


@pytest.mark.parametrize("shape", [{}, {"dtype": torch.float16, "lengths": [9, 61]}, {"is_complex": True}], ids=str)
def test_numpy_arrays(shape):
    inputs = scan_inputs("cpu", **shape)
    for actual, expected in zip(
        seqfuse.selective_scan(**all_changed(inputs, torch.Tensor.numpy)), seqfuse.selective_scan(**inputs), strict=True
    ):
        assert isinstance(actual, numpy.ndarray)
        assert_same_bits(torch.from_numpy(actual), expected)


def test_negative_strides_equal_the_reverse_direction():
    inputs = all_changed(scan_inputs("cpu"), torch.Tensor.numpy)
    out, state = seqfuse.selective_scan(**changed(inputs, lambda each: each[..., ::-1], BY_TOKEN))
    expected_out, expected_state = seqfuse.selective_scan(**inputs | {"reverse": True})
    assert numpy.array_equal(out[..., ::-1], expected_out)
    assert numpy.array_equal(state, expected_state)


def test_calls_name_their_kernels(backend):
    inputs = scan_inputs(backend.device, 2, 64, 128, dtype=torch.bfloat16)
    with seqfuse.record_calls() as calls:
        run_with_gradients(seqfuse.selective_scan, inputs, upstream_for(inputs))
    assert [call.op for call in calls] == ["selective_scan_forward", "selective_scan_backward"]
    for call in calls:
        assert call.kernel.startswith("sf_")
        assert backend.is_cuda or call.kernel.endswith(backend.name)
        assert not call.copied


def test_autocast_casts_tokens_and_leaves_weights(device):
    inputs = scan_inputs(device, C="constant")
    upstream = upstream_for(inputs)
    with torch.autocast(device, torch.bfloat16):
        actual = run_with_gradients(seqfuse.selective_scan, inputs, upstream)
    cast = changed(inputs, torch.Tensor.bfloat16, ["u", "delta", "z", "B"])
    for name, expected in run_with_gradients(seqfuse.selective_scan, cast, upstream).items():
        assert_same_bits(actual[name], expected if name == "out" else expected.float(), name)


def test_activation_checkpointing(device):
    def recomputed(**inputs):
        return torch.utils.checkpoint.checkpoint(seqfuse.selective_scan, use_reentrant=False, **inputs)

    check(scan_inputs(device), function=recomputed)


def test_output_may_be_changed_in_place(device):
    """The backward pass does not keep it."""

    def doubled(**inputs):
        out, state = seqfuse.selective_scan(**inputs)
        return out.mul_(2).div_(2), state

    check(scan_inputs(device), function=doubled)


def test_conjugated_view():
    inputs = scan_inputs("cpu", is_complex=True)
    check(inputs | {"A": inputs["A"].conj()})


@pytest.mark.gpu
def test_cuda_graph_replay_sees_new_values_and_boundaries():
    inputs = scan_inputs("cuda", 1, 64, 128, dtype=torch.bfloat16, lengths=[100, 28])
    seqfuse.selective_scan(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = seqfuse.selective_scan(**inputs)
    inputs["u"].normal_()
    inputs["cu_seqlens"][1] = 37
    graph.replay()
    for actual, expected in zip(captured, seqfuse.selective_scan(**inputs), strict=True):
        assert_same_bits(actual, expected)


@pytest.fixture
def interface(peers):
    return importlib.import_module("mamba_ssm.ops.selective_scan_interface")


def mamba_inputs(device, **shape):
    return scan_inputs(device, without=["initial_state", "return_final_state", "reverse"], **shape)


@pytest.mark.parametrize("name", ["selective_scan_fn", "selective_scan_ref"])
def test_mamba_ssm_signature(interface, name):
    parameters = inspect.signature(getattr(interface, name)).parameters
    assert " ".join(parameters) == "u delta A B C D z delta_bias delta_softplus return_last_state"


@pytest.mark.parametrize("name", ["selective_scan_fn", "selective_scan_ref"])
def test_mamba_ssm_values(interface, device, name):
    check(mamba_inputs(device, dtype=torch.bfloat16), function=getattr(interface, name))


def test_mamba_ssm_last_state_has_no_gradient(interface, device):
    inputs = mamba_inputs(device)
    inputs["u"].requires_grad_()
    out, state = interface.selective_scan_fn(**inputs, return_last_state=True)
    assert out.requires_grad
    assert not state.requires_grad
    assert_same_bits(state, seqfuse.selective_scan(**inputs, return_final_state=True)[1])


@pytest.mark.parametrize(
    "narrow", [["u"], ["B", "C"], ["u", "z", "B", "C"], [*BY_TOKEN, "A", "D", "delta_bias"]], ids=str
)
def test_mamba_ssm_takes_mixed_dtypes(interface, device, narrow):
    inputs = changed(mamba_inputs(device), torch.Tensor.bfloat16, narrow)
    results = check(inputs, function=interface.selective_scan_fn, oracle=interface.selective_scan_ref)
    assert results["out"].dtype == inputs["u"].dtype


def test_mamba_ssm_keeps_float32_under_autocast(interface, device):
    inputs = mamba_inputs(device)
    with torch.autocast(device, torch.bfloat16):
        out = interface.selective_scan_fn(**inputs)
    assert_same_bits(out, seqfuse.selective_scan(**inputs))


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


# Changes to a call with batch 1, 6 channels, length 10 and state 4.
BAD_INPUTS = [
    ({"u": randn(6, 10)}, r"u: got shape \(6, 10\), expected \(batch, channels, length\)"),
    ({"u": randn(1, 6, 10).double()}, "u: got dtype float64, expected float32, float16 or bfloat16"),
    ({"delta": randn(1, 6, 9)}, r"delta: got shape \(1, 6, 9\), expected \(1, 6, 10\) like u"),
    ({"z": randn(1, 6, 10).half()}, "z: got dtype float16, expected float32 like u"),
    ({"A": randn(5, 4)}, r"A: got shape \(5, 4\), expected \(channels=6, state\)"),
    ({"A": randn(6, 4).half()}, "A: got dtype float16, expected float32 or complex64"),
    ({"A": randn(6, 0)}, "A: got state size 0, expected 1 to 256"),
    ({"A": randn(6, 4, dtype=torch.complex64)}, r"B: got shape \(1, 4, 10\), expected .*2\*length=20"),
    ({"B": None}, "B: got nothing, expected a tensor"),
    ({"B": randn(4)}, r"B: got shape \(4\), expected \(channels, state\), \(batch, state, length\) or"),
    ({"B": randn(1, 10, 4)}, r"B: got shape \(1, 10, 4\), expected \(batch=1, state=4, length=10\)"),
    ({"B": randn(1, 4, 4, 10)}, "B: got 4 groups, expected a divisor of the 6 channels"),
    ({"B": randn(1, 0, 4, 10)}, "B: got 0 groups"),
    ({"C": randn(1, 2, 4, 10)}, "C: got 2 groups, expected 1 like B"),
    ({"C": randn(1, 4, 10).bfloat16()}, "C: got dtype bfloat16, expected float32 like u"),
    ({"C": randn(6, 4).bfloat16()}, "C: got dtype bfloat16, expected float32 like A"),
    ({"D": randn(6, 1)}, r"D: got shape \(6, 1\), expected \(channels=6\)"),
    ({"delta_bias": randn(6).half()}, "delta_bias: got dtype float16, expected float32"),
    ({"initial_state": randn(2, 6, 4)}, r"initial_state: got shape \(2, 6, 4\), expected \(batch=1, channels=6, "),
    ({"cu_seqlens": int32(0, 4, 10)}, r"initial_state: got shape \(1, 6, 4\), expected \(sequences=2, "),
    ({"cu_seqlens": torch.tensor([0, 10])}, "cu_seqlens: got dtype int64, expected int32"),
    ({"cu_seqlens": int32()}, "cu_seqlens: got no entries"),
    ({"cu_seqlens": int32(10)[0]}, r"cu_seqlens: got shape \(\), expected \(sequences \+ 1\)"),
]


@pytest.mark.parametrize(("change", "message"), BAD_INPUTS, ids=[message for _, message in BAD_INPUTS])
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        seqfuse.selective_scan(**scan_inputs("cpu", 1, 6, 10, 4) | change)


@pytest.mark.parametrize("name", ["u", "A", "B", "D", "cu_seqlens", "reverse"])
def test_wrong_type_is_named(name):
    with pytest.raises(TypeError, match=f"^{name}: got "):
        seqfuse.selective_scan(**scan_inputs("cpu", 1, 6, 10, 4) | {name: [1]})


def test_state_size_limit():
    with pytest.raises(NotImplementedError, match="^A: got state size 257, expected 1 to 256"):
        seqfuse.selective_scan(**scan_inputs("cpu", state=257))


def test_packing_needs_a_batch_of_one():
    with pytest.raises(ValueError, match="^u: got batch 2, expected 1 when cu_seqlens"):
        seqfuse.selective_scan(**scan_inputs("cpu"), cu_seqlens=int32(0, 70, 140))


@pytest.mark.parametrize("bounds", [(1, 4, 10), (0, 7, 4), (0, 4, 11), (0, -1, 10)], ids=str)
def test_bad_boundaries(device, bounds):
    inputs = scan_inputs(device, 1, 6, 10, 4, lengths=[4, 6]) | {"cu_seqlens": int32(*bounds).to(device)}
    with (
        seqfuse.override_settings(check="1" if device == "cuda" else "0"),
        pytest.raises(ValueError, match="^cu_seqlens: got "),
    ):
        seqfuse.selective_scan(**inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["delta", "A", "B", "C", "D", "z", "delta_bias", "initial_state", "cu_seqlens"])
def test_input_on_another_device(name):
    inputs = scan_inputs("cuda", lengths=[70])
    with pytest.raises(ValueError, match=f"^{name}: got device cpu, expected cuda:"):
        seqfuse.selective_scan(**inputs | {name: inputs[name].cpu()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"checkpoints": None}, "checkpoints: got nothing"),
        ({"checkpoints": torch.zeros(1)}, r"checkpoints: got shape \(1\), expected \(checkpoint_elements="),
        ({"dout": randn(2, 20, 69)}, "dout: got shape"),
        ({"dfinal_state": randn(2, 20, 15)}, "dfinal_state: got shape"),
        ({"dz": randn(2, 20, 70)}, "dz: got a tensor, expected nothing"),
        ({"dB": randn(1, 16, 70).expand(2, -1, -1)}, "dB: got strides .* elements do not overlap"),
    ],
)
def test_refused_backward_pass_writes_nothing(change, message):
    inputs = scan_inputs("cpu")
    arrays = (*(inputs[name] for name in ("u", "delta", "A", "B", "C")), *[None] * 5)
    out, _, checkpoints = selective_scan_forward(FRAMEWORK, arrays, (True, False), with_checkpoints=True)
    arguments = {"checkpoints": checkpoints, "dout": out, "dfinal_state": None, "du": torch.zeros_like(out)} | change
    with pytest.raises(ValueError, match=f"^{message}"):
        selective_scan_backward(FRAMEWORK, arrays, options=(True, False), **arguments)
    assert not arguments["du"].any()
