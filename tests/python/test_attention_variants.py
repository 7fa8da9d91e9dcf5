"""Every Hopper kernel variant, at the edges of its tiles. Some are chosen only for long or numerous sequences."""

import pytest
import torch

import seqfuse
from attention_cases import DTYPES, Problem, check_all, dtype_name
from attention_options import Case

not_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0)
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poison"), pytest.mark.skipif(not_hopper, reason="needs Hopper")]

each_dtype = pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
each_mask = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
each_summing_variant = pytest.mark.parametrize(
    ("head_size", "variant", "tile"),
    [(64, "d64_128x128_dq", 128), (96, "d96_80x128_dq", 80), (128, "d128_80x128_dq", 80)],
)


def check_on(variant, op, problems):
    with seqfuse.record_calls() as calls:
        check_all(problems)
    kernels = {call.kernel for call in calls if call.op == op}
    assert kernels
    assert all(kernel.endswith(variant) for kernel in kernels), kernels


def multiprocessors():
    return torch.cuda.get_device_properties(0).multi_processor_count


@each_dtype
@each_mask
def test_the_tall_forward_tile(dtype, causal):
    common = {"dtype": dtype, "device": "cuda", "batch": multiprocessors(), "causal": causal}
    lengths = [(129, 1023), (191, 1024), (192, 1025), (383, 640), (385, 2049)]
    problems = [Problem(*pair, heads=1, kv_heads=1, **common) for pair in lengths[:4]]
    problems.append(Problem(*lengths[4], heads=1, kv_heads=1, **common | {"batch": multiprocessors() // 3}))
    check_on("d64_192x128", "attention_forward", problems)


@each_dtype
@each_mask
@each_summing_variant
def test_dq_summed_beside_dk_and_dv(dtype, causal, head_size, variant, tile):
    lengths = [(1, 1792), (2, 1791), (tile - 1, 1793), (tile, 1728), (tile + 1, 1729), (3 * tile + 7, 1857)]
    problems = [Problem(*pair, head_size, dtype, "cuda", 2, 4, 2, causal) for pair in lengths]
    problems.append(Problem(3400, 3300, head_size - 24, dtype, "cuda", 1, 1, 1, causal))
    check_on(variant, "attention_backward", problems)


@each_dtype
@each_mask
@pytest.mark.parametrize(
    ("head_size", "value_size", "forward", "backward"),
    [
        (96, 96, "d96_128x128", "d96_96x128"),
        (40, 72, "d96_128x128", "d96_96x128"),
        (192, 128, "d192v128_128x128", "d192v128_96x64"),
        (136, 8, "d192v128_128x128", "d192v128_96x64"),
        (192, 192, "d192_128x96", "d192_96x64"),
        (64, 136, "d192_128x96", "d192_96x64"),
    ],
)
def test_sizes_between_the_powers_of_two(dtype, causal, head_size, value_size, forward, backward):
    with seqfuse.record_calls() as calls:
        for pair in [(95, 97), (96, 192), (97, 95), (193, 385), (500, 289)]:
            Case(*pair, head_size, dtype, "cuda", value_size=value_size, causal=causal).check()
    assert {call.kernel.split("16_")[1] for call in calls} == {forward, backward}


@each_summing_variant
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (1600, 100)}], ids=["down-then-up", "head-by-head"])
def test_routes_through_grouped_heads(head_size, variant, tile, options):
    """More tiles than blocks, so that some go down and some up, and enough that no group is split."""
    sizes = {"sequences": 1, "heads": 20, "kv_heads": 10}
    check_on(variant, "attention_backward", [Case(3300, 4800, head_size, device="cuda", **sizes, **options)])


@pytest.mark.sanitize
@each_summing_variant
def test_a_block_sums_dq_for_several_tiles(head_size, variant, tile):
    heads = multiprocessors() // 11
    with seqfuse.record_calls() as calls:
        Problem(tile + 9, 1600, head_size, DTYPES[0], "cuda", 1, heads, heads, True).check_against_cpu()
    assert calls[-1].kernel.endswith(variant)


@pytest.mark.sanitize
@pytest.mark.parametrize("head_size", [64, 96, 128, 192, 256])
def test_a_block_takes_several_short_tiles(head_size):
    sizes = {"batch": multiprocessors(), "heads": 2, "kv_heads": 1}
    Problem(150, 600, head_size, device="cuda", causal=True, **sizes).check_against_cpu()


RAGGED = {
    "packed": {"packed": "qk"},
    "padded": {"limits": "query_lengths key_lengths key_starts"},
    "window": {"packed": "qk", "window": (2100, 300), "sinks": True, "dlse": True, "value_size": 40},
}


@each_summing_variant
@pytest.mark.parametrize("options", RAGGED.values(), ids=RAGGED)
def test_dq_summed_over_ragged_sequences(head_size, variant, tile, options):
    queries, keys = ((tile + 1, 0, 3 * tile, 5), (4500, 900, 0, 3700)) if "packed" in options else (200, 2500)
    check_on(variant, "attention_backward", [Case(queries, keys, head_size, device="cuda", sequences=4, **options)])


@pytest.mark.sanitize
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("options", [{"causal": True}, RAGGED["window"]], ids=["causal", "ragged"])
def test_few_key_tiles_are_shared_out_by_query_heads(head_size, options):
    Case(520, 300, head_size, device="cuda", heads=12, kv_heads=2, **options).check_against_cpu()


@pytest.mark.sanitize
def test_a_block_takes_tiles_of_several_packed_sequences():
    lengths = tuple(index * 37 % 300 for index in range(multiprocessors() // 2))
    Case(lengths, lengths, device="cuda", sequences=len(lengths), packed="qk", causal=True).check_against_cpu()
