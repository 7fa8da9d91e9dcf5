"""Arrays of each library, through attention."""

import numpy
import pytest
import torch

import seqfuse
from attention_cases import Problem
from helpers import assert_same_bits
from seqfuse import _native
from seqfuse.frameworks import framework_of


@pytest.fixture(params=[torch.float32, torch.float16], ids=["float32", "float16"])
def tensors(request):
    return Problem(9, 11, 16, request.param, heads=4).tensors()[:3]


def assert_matches_torch(arrays, tensors, array_type):
    results = seqfuse.attention(*arrays, causal=True, return_lse=True)
    for actual, expected in zip(results, seqfuse.attention(*tensors, causal=True, return_lse=True), strict=True):
        assert isinstance(actual, array_type)
        assert_same_bits(torch.from_dlpack(actual), expected)


class Lender:
    """An array that has the DLPack protocol, as it was before version 1, and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class TestNumPy:
    def test_results(self, tensors):
        assert_matches_torch([each.numpy() for each in tensors], tensors, numpy.ndarray)

    @pytest.mark.parametrize("flag", [False, True])
    def test_its_bool_is_a_flag(self, tensors, flag):
        arrays = [each.numpy() for each in tensors]
        actual, expected = (seqfuse.attention(*arrays, causal=each) for each in (numpy.bool_(flag), flag))
        numpy.testing.assert_array_equal(actual, expected)

    def test_its_float_is_no_flag(self, tensors):
        with pytest.raises(TypeError, match="^causal: got .*, expected an integer or a bool"):
            seqfuse.attention(*(each.numpy() for each in tensors), causal=numpy.float32(1))

    def test_negative_and_odd_strides(self, tensors):
        q, k, v = (each.numpy() for each in tensors)
        arrays = numpy.asfortranarray(q), k[:, ::-1].copy()[:, ::-1], v[..., ::-1].copy()[..., ::-1]
        assert_matches_torch(arrays, tensors, numpy.ndarray)

    def test_read_only_arrays_are_not_copied(self, tensors):
        q, k, v = tensors
        arrays = [numpy.broadcast_to(each[:1].numpy(), each.shape) for each in tensors]
        with seqfuse.record_calls() as calls:
            assert_matches_torch(arrays, [q[[0, 0]], k[[0, 0]], v[[0, 0]]], numpy.ndarray)
        assert calls[0].copied == ()
        assert not arrays[0].flags.writeable

    def test_a_misaligned_array(self, tensors):
        q, k, v = (each.numpy() for each in tensors)
        misaligned = numpy.frombuffer(b"\0" + q.tobytes(), q.dtype, offset=1).reshape(q.shape)
        assert_matches_torch([misaligned, k, v], tensors, numpy.ndarray)

    def test_a_read_only_output_is_refused(self, tensors):
        q, k, v = (each.numpy() for each in tensors)
        out = numpy.broadcast_to(numpy.zeros_like(q), q.shape)
        with pytest.raises(ValueError, match="^out: got a read-only array"):
            _native.attention_forward(framework_of(q, "q"), q, k, v, out, *[None] * 26)
        assert not out.any()

    @pytest.mark.parametrize("dtype", [">f4", "O", "f8"])
    def test_a_dtype_that_cannot_be_used(self, tensors, dtype):
        q, k, v = (each.numpy() for each in tensors)
        with pytest.raises(ValueError, match="^k: got .*dtype"):
            seqfuse.attention(q, k.astype(dtype), v)

    def test_a_masked_array_is_refused(self, tensors):
        q, k, v = (each.numpy() for each in tensors)
        with pytest.raises(TypeError, match="^k: got .*MaskedArray"):
            seqfuse.attention(q, numpy.ma.masked_less(k, 0), v)


class TestTorch:
    def test_with_and_without_the_exchange_table(self, device):
        class Old(torch.Tensor):
            __dlpack_c_exchange_api__ = None

        tensors = Problem(9, 11, device=device).tensors()[:3]
        assert_matches_torch([each.as_subclass(Old) for each in tensors], tensors, torch.Tensor)

    def test_parameters(self, tensors):
        out = seqfuse.attention(*map(torch.nn.Parameter, tensors))
        assert type(out) is torch.Tensor
        assert_same_bits(out, seqfuse.attention(*tensors))

    @pytest.mark.parametrize("which", range(3), ids=list("qkv"))
    def test_a_lazily_negated_view(self, tensors, which):
        lazy = list(tensors)
        lazy[which] = torch._neg_view(-tensors[which])
        assert_matches_torch(lazy, tensors, torch.Tensor)

    def test_a_lazy_view_is_never_written(self, tensors):
        out = torch._neg_view(torch.zeros_like(tensors[0]))
        with pytest.raises(ValueError, match="^out: got a lazily negated"):
            _native.attention_forward(framework_of(out, "q"), *tensors, out, *[None] * 26)

    @pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
    @pytest.mark.parametrize("name", "qv")
    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda x: x.to("meta"), "device meta"),
            (lambda x: x.to_sparse(), "layout torch.sparse_coo"),
            (lambda x: torch.nested.as_nested_tensor(list(x)), "a nested tensor"),
        ],
    )
    def test_a_tensor_without_plain_memory(self, tensors, name, change, message):
        inputs = dict(zip("qkv", tensors, strict=True))
        with pytest.raises(ValueError, match=f"^{name}: got {message}, expected "):
            seqfuse.attention(**inputs | {name: change(inputs[name])})

    def test_an_update_in_place_is_seen_by_autograd(self):
        state = torch.ones(3)
        loss = (state * torch.ones(3, requires_grad=True)).sum()
        framework_of(state, "state").will_write(state, "state")
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    @pytest.mark.gpu
    def test_pinned_memory_is_on_the_cpu(self, tensors):
        assert_matches_torch([each.pin_memory() for each in tensors], tensors, torch.Tensor)


def test_mixed_libraries_and_other_objects(tensors):
    q, k, v = tensors
    with pytest.raises(TypeError, match="^k: got numpy.ndarray, expected a torch.Tensor"):
        seqfuse.attention(q, k.numpy(), v)
    with pytest.raises(TypeError, match="^v: got torch.Tensor, expected a numpy.ndarray"):
        seqfuse.attention(q.numpy(), k.numpy(), v)
    with pytest.raises(TypeError, match="^q: got list, expected a torch, NumPy"):
        seqfuse.attention(q.tolist(), k, v)
    with pytest.raises(TypeError, match="^v: got float, expected a torch.Tensor"):
        seqfuse.attention(q.requires_grad_(), k, 1.0)


def test_a_bare_dlpack_array_gives_numpy_results(tensors):
    arrays = [Lender(each.transpose(1, 3).contiguous().transpose(1, 3).numpy()) for each in tensors]
    assert_matches_torch(arrays, tensors, numpy.ndarray)


def test_a_final_state_is_refused_for_a_bare_dlpack_array():
    x, weight = Lender(numpy.ones((1, 2, 5), "float32")), Lender(numpy.ones((2, 3), "float32"))
    assert seqfuse.causal_conv1d(x, weight)[0, 0].tolist() == [1, 2, 3, 3, 3]
    with pytest.raises(TypeError, match="^weight: got a Lender without a shape"):
        seqfuse.causal_conv1d(x, weight, return_final_state=True)


@pytest.mark.gpu
def test_a_bare_dlpack_array_on_the_gpu_is_refused():
    with pytest.raises(NotImplementedError, match="^q: got DLPack device type 2, expected the CPU"):
        seqfuse.attention(*[Lender(torch.zeros(1, 1, 1, 64, dtype=torch.float16, device="cuda"))] * 3)


def test_an_array_api_library():
    xp = pytest.importorskip("array_api_strict")
    tensors = Problem(9, 11, 16, torch.float32).tensors()[:3]
    arrays = [xp.asarray(numpy.asfortranarray(each.numpy())) for each in tensors]
    assert_matches_torch(arrays, tensors, type(arrays[0]))


def test_a_float32_sum_of_an_array_api_library():
    xp = pytest.importorskip("array_api_strict")
    x = torch.randn(3, 8)
    results = seqfuse.rms_norm(xp.asarray(x.numpy()), return_sum=True, float32_sum=True)
    for actual, expected in zip(results, (seqfuse.rms_norm(x), x), strict=True):
        assert_same_bits(torch.from_dlpack(actual), expected)


class TestJax:
    @pytest.fixture
    def jax(self):
        jax = pytest.importorskip("jax")
        with jax.default_device(jax.devices("cpu")[0]):
            yield jax

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_results(self, jax, dtype):
        tensors = Problem(9, 11, 16, getattr(torch, dtype)).tensors()[:3]
        arrays = [jax.numpy.asarray(each.float().numpy()).astype(dtype) for each in tensors]
        assert_matches_torch(arrays, tensors, jax.Array)
        assert not jax.numpy.zeros_like(arrays[0]).any()  # results do not share a cached constant

    def test_tracers_and_updates_in_place_are_refused(self, jax):
        x = jax.numpy.ones((1, 2, 1, 8))
        with pytest.raises(NotImplementedError, match="^q: got a tracer"):
            jax.jit(seqfuse.attention)(x, x, x)
        with pytest.raises(ValueError, match="^state: got an immutable JAX array"):
            framework_of(x, "x").will_write(x, "state")


@pytest.mark.gpu
def test_cupy_on_a_side_stream():
    cupy = pytest.importorskip("cupy")
    tensors = Problem(130, 150, dtype=torch.float16, device="cuda").tensors()[:3]
    expected = seqfuse.attention(*tensors).cpu()
    with cupy.cuda.Stream(non_blocking=True):
        out = seqfuse.attention(*(cupy.asarray(each.cpu().numpy()) for each in tensors))
        assert isinstance(out, cupy.ndarray)
        assert_same_bits(torch.from_numpy(out.get()), expected)


def test_a_repeated_call_is_still_checked(monkeypatch):
    """The binding skips the plan of a call like an earlier one, though addresses and values may have changed."""
    monkeypatch.setattr("seqfuse._calls._warned", set())
    x, weight = torch.randn(1, 4, 9), torch.randn(4, 3)
    expected = seqfuse.causal_conv1d(x, weight, cu_seqlens=torch.tensor([0, 4, 9]))
    with pytest.raises(ValueError, match=r"^cu_seqlens: got"):
        seqfuse.causal_conv1d(x, weight, cu_seqlens=torch.tensor([0, 4, 10]))
    seqfuse.causal_conv1d(x, weight, cu_seqlens=torch.tensor([0, 4, 9]))
    misaligned = torch.frombuffer(bytearray(b"\0" + x.numpy().tobytes()), dtype=torch.float32, offset=1).view_as(x)
    with pytest.warns(seqfuse.LayoutWarning, match="misaligned"):
        assert_same_bits(seqfuse.causal_conv1d(misaligned, weight, cu_seqlens=torch.tensor([0, 4, 9])), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(), (5,), (2, 0, 3), (2, 1, 3), torch.Size([4, 3, 2])])
def test_results_on_a_gpu_are_what_torch_would_allocate(shape):
    like = torch.empty(1, dtype=torch.float16, device="cuda")
    for name, dtype in ((None, like.dtype), ("float32", torch.float32)):
        actual, expected = framework_of(like, "like").empty(like, shape, name), like.new_empty(shape, dtype=dtype)
        for fact in (torch.Tensor.size, torch.Tensor.stride, torch.Tensor.type, torch.Tensor.get_device):
            assert fact(actual) == fact(expected)
