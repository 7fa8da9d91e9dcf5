"""seqfuse.rotary."""

import functools

import pytest
import torch

import seqfuse
from compile_cases import assert_compiles, opcheck
from helpers import assert_matches_reference, assert_same_bits, on_device, randn, require_memory
from layouts import VIEWS, surrounded_by_nan, with_huge_stride
from seqfuse.reference.rotary import rotary as reference

pytestmark = pytest.mark.usefixtures("poison")

both_orders = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def tables(positions, pairs, device, dtype=torch.float32):
    angles = 7 * randn(positions, pairs, device=device)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def check(x, cos, sin, dout=None, **options):
    def bound(function):
        def call(x):
            wide = x.dtype == torch.float64
            return function(x, *(each.double() if wide else each for each in (cos, sin)), **options)

        return call

    dout = torch.randn_like(x) if dout is None else dout
    return assert_matches_reference(bound(seqfuse.rotary), bound(reference), {"x": x}, {"out": dout})


@both_orders
def test_a_quarter_turn_by_hand(device, interleaved):
    x = torch.tensor([1.0, 2, 3, 4, 5], device=device).view(1, 1, 1, 5)
    cos, sin = torch.tensor([[[0.0, 1]], [[1.0, 0]]], device=device)
    expected = [-2, 1, 3, 4, 5] if interleaved else [-3, 2, 1, 4, 5]
    assert seqfuse.rotary(x, cos, sin, interleaved=interleaved).flatten().tolist() == expected


@pytest.mark.sanitize
@both_orders
@pytest.mark.parametrize(
    ("size", "pairs"), [(128, 64), (72, 16), (80, 20), (512, 256), (33, 16), (2, 1), (1, 0), (16, 0)], ids=str
)
def test_sizes(backend, size, pairs, interleaved):
    x = randn(2, 5, 7, size, dtype=torch.bfloat16, device=backend.device)
    check(x, *tables(9, pairs, backend.device), interleaved=interleaved, offsets=4)


@pytest.mark.parametrize("table_dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_dtypes(device, dtype, table_dtype):
    check(randn(2, 3, 2, 32, dtype=dtype, device=device), *tables(3, 8, device, table_dtype), inverse=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_packed_sequences_with_offsets_and_spare_tokens(backend, index_dtype):
    x, dout = randn(2, 1, 14, 3, 32, device=backend.device)
    x[:, 12:] = dout[:, 12:] = torch.nan
    indices = functools.partial(torch.tensor, dtype=index_dtype, device=backend.device)
    options = {"cu_seqlens": indices([0, 0, 5, 5, 6, 12]), "offsets": indices([-9, 2, 99, 9, 0])}
    results = check(x, *tables(10, 16, backend.device), dout, **options)
    assert not any(each[:, 12:].any() for each in results.values())


@pytest.mark.parametrize("shape", [(0, 2, 2), (2, 0, 2), (2, 2, 0), (65537, 1, 1), (1, 1, 65537)], ids=str)
def test_nothing_or_very_many(device, shape):
    check(randn(*shape, 2, device=device), *tables(2, 1, device))


@pytest.mark.parametrize("view", [*VIEWS.values(), surrounded_by_nan], ids=[*VIEWS, "slice"])
def test_strides(backend, view):
    x, dout = randn(2, 2, 3, 5, 32, dtype=torch.float16, device=backend.device)
    with seqfuse.record_calls() as calls:
        check(view(x), *map(view, tables(3, 16, backend.device)), view(dout))
    assert not any(call.copied for call in calls)


def test_offsets_past_32_bits(device):
    require_memory(device, 12)
    x, (cos, sin) = randn(3, 2, 2, 16, dtype=torch.float16, device=device), tables(2, 8, device)
    spread = seqfuse.rotary(with_huge_stride(x, 0, 2**31 + 64), cos, sin, in_place=True)
    assert_same_bits(spread, seqfuse.rotary(x, cos, sin))


@both_orders
def test_in_place_in_a_slice(backend, interleaved):
    x = surrounded_by_nan(randn(2, 3, 5, 48, dtype=torch.bfloat16, device=backend.device))
    call = functools.partial(seqfuse.rotary, x, *tables(3, 16, backend.device), interleaved=interleaved)
    expected, version = call(), x._version
    assert call(in_place=True) is x
    assert x._version > version
    assert_same_bits(x, expected)
    assert int((~x._base.isnan()).sum()) == x.numel()


def test_pieces_equal_the_whole(device):
    x, (cos, sin) = randn(2, 9, 2, 16, device=device), tables(9, 8, device)
    pieces = [seqfuse.rotary(x[:, :4], cos, sin), seqfuse.rotary(x[:, 4:], cos, sin, offsets=4)]
    assert_same_bits(torch.cat(pieces, 1), seqfuse.rotary(x, cos, sin))


def test_numpy():
    arrays = randn(2, 3, 2, 8), *tables(3, 4, "cpu")
    assert_same_bits(torch.tensor(seqfuse.rotary(*(each.numpy() for each in arrays))), seqfuse.rotary(*arrays))


@pytest.mark.parametrize("in_place", [False, True])
def test_compiles(in_place):
    def function(x, cos, sin):
        return seqfuse.rotary(x, cos, sin, offsets=1, in_place=in_place) * 2

    calls = [(randn(2, n, 3, 8).requires_grad_(not in_place), *tables(9, 4, "cpu")) for n in (5, 7)]
    assert opcheck(function, *calls[0]) == ["rotary_in_place" if in_place else "rotary"]
    assert_compiles(function, *calls)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"x": torch.zeros(2, 3, 8)}, ValueError, "x: got shape"),
        ({"x": torch.zeros(2, 3, 1, 6)}, ValueError, "cos: got 4 pairs"),
        ({"sin": torch.zeros(5, 3)}, ValueError, "sin: got shape"),
        ({"offsets": 3}, ValueError, "cos: got 5 positions, expected 3 to 5"),
        ({"offsets": torch.tensor([0, -1])}, ValueError, "cos: got 5 positions, expected -1 to 1"),
        ({"offsets": torch.tensor([0])}, ValueError, "offsets: got shape"),
        ({"cu_seqlens": torch.tensor([0, 3])}, ValueError, "x: got shape"),
        ({"cos": torch.zeros(5, 4, requires_grad=True)}, NotImplementedError, "cos: got tables"),
        ({"x": torch.zeros(2, 3, 1, 8, requires_grad=True)}, NotImplementedError, "in_place: got True"),
    ],
)
def test_bad_arguments(device, change, kind, message):
    cos, sin = tables(5, 4, "cpu")
    arguments = {"x": torch.ones(2, 3, 1, 8), "cos": cos, "sin": sin} | change
    arguments = on_device(arguments, device)
    before = arguments["x"].clone()
    with seqfuse.override_settings(check="1"), pytest.raises(kind, match=f"^{message}"):
        seqfuse.rotary(**arguments, in_place=True)
    assert_same_bits(arguments["x"], before)


@pytest.mark.gpu
@pytest.mark.sanitize
def test_gpu_leaves_tokens_outside_the_tables_as_they_are():
    x, offsets = randn(3, 2, 2, 16, device="cuda"), torch.tensor([4, -(2**63), 2**63 - 1], device="cuda")
    with seqfuse.override_settings(check="0"):
        assert_same_bits(seqfuse.rotary(x, *tables(4, 8, "cuda"), offsets=offsets), x)
