"""Every portable kernel variant at the edges of its tiles, and each way that its plans have of doing a thing."""

import pytest
import torch

import seqfuse
from attention_cases import DTYPES, dtype_name
from attention_options import Case, check, run
from helpers import assert_same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poison", "portable_path")]

# The head size and an option that choose each variant, in both passes.
VARIANTS = {
    "d32": {"head_size": 32},
    "d64": {"head_size": 64},
    "d64_options": {"head_size": 64, "slopes": "heads"},
    "d96": {"head_size": 96},
    "d128": {"head_size": 128},
    "d128_options": {"head_size": 128, "slopes": "heads"},
    "d256": {"head_size": 256},
    "d256_options": {"head_size": 256, "slopes": "heads"},
}
each_variant = pytest.mark.parametrize("variant", VARIANTS)
each_size = pytest.mark.parametrize("head_size", [64, 128, 256])


@pytest.fixture
def portable_path():
    with seqfuse.override_settings(cuda_path="portable"):
        yield
    torch.cuda.synchronize()


def check_on(variant, cases, judge=Case.check):
    """Few queries have a forward kernel of their own, so only the backward pass is sure to run the variant."""
    with seqfuse.record_calls() as calls:
        for case in cases:
            judge(case.but(device="cuda"))
    ours = [call for call in calls if "_portable_" in call.kernel]
    assert {call.op for call in ours} == {"attention_forward", "attention_backward"}
    assert all(call.kernel.endswith(variant) for call in ours), {call.kernel for call in ours}


@each_variant
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
def test_lengths_around_the_tiles(variant, dtype):
    lengths = [(15, 127), (17, 129), (31, 64), (97, 31), (127, 33), (128, 128), (129, 63), (257, 65), (160, 385)]
    common = VARIANTS[variant] | {"dtype": dtype}
    check_on(variant, [Case(*pair, causal=index % 2 == 0, **common) for index, pair in enumerate(lengths)])


@pytest.mark.parametrize(
    ("variant", "sizes"),
    [
        ("d32", [(8, 24)]),
        ("d64", [(40, 56)]),
        ("d64_options", [(8, 64), (32, 40), (40, 8)]),
        ("d96", [(72, 88)]),
        ("d128", [(120, 104)]),
        ("d128_options", [(96, 104), (104, 96), (16, 128), (72, 64)]),
        ("d256", [(232, 248)]),
        ("d256_options", [(136, 136), (160, 168), (192, 128), (232, 224), (24, 256)]),
    ],
)
def test_heads_narrower_than_their_kernel(variant, sizes):
    check_on(variant, [Case(150, 170, head, value_size=value, causal=True) for head, value in sizes])


@each_variant
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"window": (200, 70), "limits": "key_starts key_lengths"},
        {"packed": "qk", "sequences": 4, "chunk": 300},
    ],
    ids=["full", "causal", "window", "packed"],
)
def test_a_fixed_order_gives_the_same_bits(variant, options):
    case = Case(700, 900, device="cuda", deterministic=True, **VARIANTS[variant], **options)
    arguments = case.arguments()
    first = check(arguments, title=repr(case))
    for _ in range(5):
        for name, value in run(arguments).items():
            assert_same_bits(value, first[name], name)


@each_size
def test_a_fixed_order_with_more_blocks_than_run_at_once(head_size):
    heads = torch.cuda.get_device_properties(0).multi_processor_count // 4
    case = Case(300, 1100, head_size, device="cuda", sequences=1, heads=heads, kv_heads=heads, deterministic=True)
    arguments = case.but(mask="1hqk", blocks=True).arguments()
    assert_same_bits(run(arguments)["dq"], check(arguments)["dq"])


@each_size
@pytest.mark.parametrize("deterministic", [False, True], ids=["free", "fixed"])
@pytest.mark.parametrize(
    "options",
    [
        {"queries": 900, "keys": 900, "heads": 6, "causal": True},
        {"queries": 5000, "keys": 77, "heads": 1, "value_size": 40},
        {"queries": 2500, "keys": 2500, "heads": 2, "sequences": 1, "window": 900},
        {
            "queries": 1300,
            "keys": 300,
            "heads": 7,
            "sequences": 4,
            "packed": "qk",
            "limits": "key_starts",
            "dropout": 0.1,
        },
    ],
    ids=["heads", "queries", "window", "packed"],
)
def test_blocks_that_share_a_tile_of_keys(head_size, deterministic, options):
    Case(head_size=head_size, device="cuda", kv_heads=1, deterministic=deterministic, **options).check()


@each_size
def test_a_mask_that_hides_more_steps_than_a_warp_looks_up(head_size):
    arguments = Case(2400, 2400, head_size, device="cuda", sequences=1, heads=2, kv_heads=1).arguments()
    documents = torch.bucketize(torch.arange(2400), torch.tensor([70, 1200, 2300]), right=True).cuda()
    check(arguments | {"mask": (documents[:, None] == documents) | (documents == 0)})


@each_size
@pytest.mark.parametrize(
    "options",
    [
        {"bias": "bhqk"},
        {"bias": "bhqk", "causal": True, "limits": "query_lengths key_lengths", "dropout": 0.2},
        {"bias": "bhqk", "softcap": 3.0, "blocks": True},
        {"bias": "1hqk", "mask": "b1qk", "blocks": True},
        {"bias": "111k", "wide_bias": True},
        {"bias": "1hqk", "packed": "qk", "sequences": 4},
    ],
    ids=["fused", "cleared", "direct", "shares", "rows", "packed"],
)
def test_each_way_to_the_gradient_of_a_bias(head_size, options):
    Case(203, 328, head_size, device="cuda", **options).check()


@pytest.mark.sanitize
@each_variant
def test_partial_tiles_in_a_fixed_order(variant):
    bias = "bhqk" if "options" in variant else ""
    common = {"sequences": 1, "heads": 2, "kv_heads": 1, "causal": True, "deterministic": True}
    check_on(variant, [Case(139, 168, bias=bias, **common, **VARIANTS[variant])], Case.check_against_cpu)
