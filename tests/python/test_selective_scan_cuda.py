"""What only the GPU's selective scan has: pieces of sequences, chains of blocks, and its ways through memory."""

import pytest
import torch

import seqfuse
from helpers import assert_same_bits, changed, run_with_gradients
from layouts import channel_last
from scan_cases import BY_TOKEN, DTYPES, OPTIONAL, check, scan_inputs, upstream_for

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poison")]

DEVICE = "cuda"


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.float32, {"state": 19, "reverse": True}),
        (torch.bfloat16, {"lengths": [1085, 0, 5]}),
        (torch.float16, {"B": 2, "C": 2, "without": ["z", "initial_state"]}),
    ],
    ids=["reverse", "packed", "grouped"],
)
def test_sequences_cut_into_pieces(dtype, shape):
    inputs = scan_inputs(DEVICE, 1, 36, 1100, dtype=dtype, **shape)
    inputs["A"][:, :4] *= 0.01  # these remember across pieces
    with seqfuse.record_calls() as calls:
        seqfuse.selective_scan(**inputs)
    assert calls[0].workspace_bytes > 0  # only pieces need one
    check(inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "shape", [{"dtype": torch.bfloat16}, {"state": 24, "B": "constant"}, {"state": 8, "is_complex": True}], ids=str
)
def test_several_chains_and_a_short_last_one(shape):
    check(scan_inputs(DEVICE, 1, 300, 70, **shape))


@pytest.mark.parametrize("layout", [torch.clone, channel_last], ids=["channel_first", "channel_last"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_more_blocks_than_the_gpu_holds(dtype, layout):
    """Chains then wait across waves of blocks."""
    check(changed(scan_inputs(DEVICE, 12, 1040, 136, dtype=dtype), layout, BY_TOKEN))


@pytest.mark.sanitize
@pytest.mark.parametrize("reverse", [False, True], ids=["onward", "reverse"])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_rows_at_every_alignment_between_nans(dtype, reverse):
    """Such rows are copied in aligned vectors, which also hold their neighbours."""

    def between_nans(tensor):
        return torch.nn.functional.pad(tensor, (1, 1), value=torch.nan)[..., 1:-1]

    inputs = scan_inputs(DEVICE, 2, 19, 131, 11, dtype=dtype, reverse=reverse)
    check(changed(inputs, between_nans, BY_TOKEN), changed(upstream_for(inputs), between_nans, ["out"]))


@pytest.mark.parametrize(
    "shape",
    [
        {"state": 4, "dtype": torch.bfloat16, "reverse": True},
        {"state": 3, "C": "constant", "lengths": [1550]},
        {"state": 2, "is_complex": True},
    ],
    ids=str,
)
def test_pieces_that_run_in_turn(shape):
    """A few more tiles than the GPU holds."""
    channels = 16 * (3 * torch.cuda.get_device_properties(DEVICE).multi_processor_count + 1)
    inputs = scan_inputs(DEVICE, 1, channels, 1560, **shape)
    inputs["A"][:, :1] *= 0.01
    with seqfuse.record_calls() as calls:
        seqfuse.selective_scan(**inputs)
    assert calls[0].workspace_bytes > 0
    check(inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("length", "layout"), [(136, torch.clone), (133, torch.clone), (136, channel_last)], ids=["aligned", "odd", "last"]
)
def test_blocks_of_several_tiles(length, layout):
    """With a sequence for each place on the GPU, a block takes all its channels."""
    batch = 3 * torch.cuda.get_device_properties(DEVICE).multi_processor_count
    check(changed(scan_inputs(DEVICE, batch, 40, length, 8, dtype=torch.bfloat16), layout, BY_TOKEN))


def serial_inputs(channels=120, **shape):
    """Enough channels for the serial kernel, the last block of which is not full."""
    batch = torch.cuda.get_device_properties(DEVICE).multi_processor_count
    return scan_inputs(DEVICE, batch, channels, **{"dtype": torch.bfloat16} | shape)


def forward_and_kernel(inputs):
    with seqfuse.record_calls() as calls:
        results = seqfuse.selective_scan(**inputs)
    return results, calls[0].kernel


@pytest.mark.parametrize(
    "shape",
    [
        {"length": 8},
        {"length": 128, "state": 14, "B": 2, "C": 2},
        {"length": 136, "dtype": torch.float16},
        {"length": 264, "without": OPTIONAL},
    ],
    ids=str,
)
def test_serial_forward(shape):
    """The backward pass starts from its checkpoints."""
    inputs = serial_inputs(**shape)
    assert "serial" in forward_and_kernel(inputs)[1]
    check(inputs)


@pytest.mark.sanitize
def test_serial_forward_reads_only_its_rows_and_repeats_its_bits():
    def between_nans(tensor):
        return torch.nn.functional.pad(tensor, (8, 8, 1, 1), value=torch.nan)[..., 1:-1, 8:-8]

    inputs = serial_inputs(length=104, state=15)
    expected, kernel = forward_and_kernel(inputs)
    actual, same_kernel = forward_and_kernel(changed(inputs, between_nans, BY_TOKEN))
    assert "serial" in kernel
    assert same_kernel == kernel
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


def test_graph_replays_both_passes():
    """With pieces and chains, whose counters every replay must reset."""
    inputs = scan_inputs(DEVICE, 1, 160, 2048, dtype=torch.bfloat16)
    upstream = upstream_for(inputs)
    run_with_gradients(seqfuse.selective_scan, inputs, upstream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run_with_gradients(seqfuse.selective_scan, inputs, upstream)
    for _ in range(3):
        inputs["u"].normal_()
        graph.replay()
        for name, expected in run_with_gradients(seqfuse.selective_scan, inputs, upstream).items():
            assert_same_bits(captured[name], expected, name)
