"""What is particular to the GPU's decoding kernels: their tiles, their rows and how they share keys out."""

import pytest
import torch

import attention_cases
import seqfuse
from attention_options import Case, judge, run
from helpers import assert_same_bits, changed

gpu_path = attention_cases.gpu_path
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poison", "gpu_path")]

STEP = Case(1, 700, 128, device="cuda", sequences=5, heads=8, limits="key_lengths", cache_rows=True)


def check(arguments):
    with seqfuse.record_calls() as calls:
        results = run(arguments)
    assert calls[0].kernel.startswith("sf_attention_decode_")
    judge(results, arguments)
    return results


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (256, 256), (8, 8), (72, 128), (192, 128), (40, 136)], ids=str)
def test_every_kernel_twice(sizes, dtype):
    arguments = STEP.but(queries=2, head_size=sizes[0], value_size=sizes[1], dtype=dtype, causal=True).arguments()
    assert_same_bits(check(arguments)["out"], run(arguments)["out"])


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("splits", [0, 1, 3, 1000])
def test_lengths_around_tiles(head_size, splits):
    lengths = [0, 1, 2, *(tile + step for tile in (16, 32, 64, 128, 384) for step in (-1, 0, 1))]
    case = STEP.but(keys=385, head_size=head_size, sequences=len(lengths), limits="", splits=splits)
    check(case.arguments() | {"key_lengths": torch.tensor(lengths, device="cuda")})


@pytest.mark.sanitize
@pytest.mark.parametrize(("queries", "group"), [(1, 1), (3, 5), (1, 17), (4, 8), (3, 11), (16, 4), (5, 13), (1, 130)])
@pytest.mark.parametrize("head_size", [64, 256])
def test_rows_around_warps_and_items(head_size, queries, group):
    check(
        STEP.but(
            queries=queries, head_size=head_size, heads=2 * group, sequences=2, causal=True, sinks=True
        ).arguments()
    )


@pytest.mark.parametrize("page_size", [1, 3, 16, 100, 256])
def test_pages_give_the_bits_of_a_contiguous_cache(page_size):
    paged = STEP.but(cache_rows=False, page_size=page_size, limits="key_lengths key_starts").arguments()
    table = paged["page_table"].clamp(max=len(paged["k"]) - 1)
    dense = changed(paged, lambda each: each[table].flatten(1, 2), "kv")
    dense |= {"page_table": None}
    assert_same_bits(check(paged)["out"], run(dense)["out"])


@pytest.mark.sanitize
@pytest.mark.parametrize("options", [{}, {"window": 40}, {"splits": 4}, {"batch_invariant": True}], ids=str)
def test_a_prefill_among_steps(options):
    check(STEP.but(queries=(1, 0, 50, 1, 2, 1, 1, 1), sequences=8, packed="q", causal=True, **options).arguments())


@pytest.mark.parametrize(("sequences", "kv_heads", "keys"), [(1, 1, 40000), (3, 8, 5000), (300, 1, 900), (2, 300, 300)])
def test_one_long_sequence_among_short_ones(sequences, kv_heads, keys):
    case = STEP.but(keys=keys, head_size=16, sequences=sequences, heads=kv_heads, kv_heads=kv_heads, limits="")
    lengths = torch.arange(sequences, device="cuda") % 7
    lengths[sequences // 2] = keys
    check(case.arguments() | {"key_lengths": lengths})


@pytest.mark.parametrize(("sequences", "heads"), [(65537, 1), (1, 65537)])
def test_more_than_65535(sequences, heads):
    check(STEP.but(keys=3, head_size=8, sequences=sequences, heads=heads, kv_heads=heads).arguments())


@pytest.mark.parametrize("change", [{"queries": 0}, {"keys": 0}], ids=str)
def test_nothing_to_do(change):
    check(STEP.but(**change).arguments())


@pytest.mark.parametrize("splits", [0, 5])
def test_invariant_bits_whatever_the_batch_the_capacity_and_the_padding(splits):
    arguments = STEP.but(keys=20000, sequences=3, batch_invariant=True, splits=splits, limits="").arguments()
    lengths = [20000, 3000, 70]
    whole = run(arguments | {"key_lengths": torch.tensor(lengths, device="cuda")})
    for index, length in enumerate(lengths):
        row = arguments["cache_rows"][index]
        alone = {name: arguments[name][row, None, :length] for name in "kv"}
        alone = changed(alone, lambda each: torch.nn.functional.pad(each, (0, 0, 0, 0, 5, 0), value=torch.nan))
        alone |= {"q": arguments["q"][index, None], "cache_rows": 0 * row[None], "key_starts": 0 * row[None] + 5}
        for name, value in run(arguments | alone).items():
            assert_same_bits(value, whole[name][index, None], name)
