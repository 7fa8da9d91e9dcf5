"""The causal convolution's update step."""

import pytest
import torch

import seqfuse
from conv_cases import DTYPES, make_case
from helpers import all_changed, assert_same_bits, assert_within_bound, randn, widen
from layouts import surrounded_by_nan, with_huge_stride
from seqfuse.reference.causal_conv1d import causal_conv1d_update as reference

pytestmark = pytest.mark.usefixtures("poison")


def make_step(device, shape=(3, 37), *, slots=None, columns=4, width=4, dtype=torch.float32, **indices):
    return {
        "x": randn(*shape, dtype=dtype, device=device),
        "state": randn(slots or shape[0], shape[1], columns, dtype=dtype, device=device),
        "weight": randn(shape[1], width, device=device),
        "bias": randn(shape[1], device=device),
        "activation": "silu",
        **{name: torch.tensor(values, dtype=torch.int32, device=device) for name, values in indices.items()},
    }


def check(step):
    state = step["state"].clone()
    exact = reference(**{name: widen(value) for name, value in step.items()})
    plain = reference(**step | {"state": state})
    out = seqfuse.causal_conv1d_update(**step)
    assert_within_bound(out, exact, plain)
    assert_same_bits(step["state"], state, "state")
    return out


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [2, 4, 5, 8])
def test_shifting_and_ring_states(backend, dtype, width):
    for columns, length in [(width - 1, 1), (width, 1), (width + 5, 3), (width, 2 * width + 1)]:
        options = {"columns": columns, "width": width, "dtype": dtype}
        check(make_step(backend.device, (3, 37, length), **options))
        check(make_step(backend.device, (3, 37, length), cache_seqlens=[0, columns - 1, 2**31 - 1], **options))


@pytest.mark.parametrize("shape", [(3, 300), (3, 37, 0), (0, 37), (2, 0), (2, 20, 600), (2, 66000)])
def test_shapes(backend, shape):
    check(make_step(backend.device, shape, dtype=torch.bfloat16) | {"bias": None, "activation": None})


@pytest.mark.sanitize
@pytest.mark.parametrize("ring", [{}, {"cache_seqlens": [5, 1, 2, 7]}], ids=["shift", "ring"])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_state_indices_change_only_their_slots(backend, ring, index_dtype):
    step = make_step(backend.device, (4, 37, 2), slots=6, state_indices=[4, -1, 0, -1], **ring)
    step |= {name: step[name].to(index_dtype) for name in ("state_indices", *ring)}
    step["state"][1:4] = step["x"][1] = torch.nan
    assert not check(step)[1::2].any()


def test_views_between_nan(backend):
    step = make_step(backend.device, (3, 37, 2), dtype=torch.float16)
    step |= {name: surrounded_by_nan(step[name].mT, margin=3).mT for name in ("x", "state", "weight")}
    check(step)
    assert step["state"]._base.isfinite().sum() == step["state"].numel()


def test_slot_stride_past_32_bits(device):
    step = make_step(device, (2, 8), slots=3, dtype=torch.bfloat16, state_indices=[2, 1])
    check(step | {"state": with_huge_stride(step["state"], 0, 2**31 + 8)})


@pytest.mark.parametrize(("batch", "columns", "ring"), [(2, 3, False), (2, 4, False), (2, 6, True), (66000, 4, False)])
def test_steps_continue_a_prefill(device, batch, columns, ring):
    inputs, _ = make_case(device, batch, 2 if batch > 2 else 12, 12, dtype=torch.bfloat16, states=False)
    x = inputs.pop("x")
    out, final_state = seqfuse.causal_conv1d(x[:, :, :columns], **inputs, return_final_state=True)
    state = torch.nn.functional.pad(final_state, (columns - 3, 0))
    for t in range(columns, 12):
        seen = torch.full((batch,), t, device=device) if ring else None
        step = seqfuse.causal_conv1d_update(x[:, :, t], state, **inputs, cache_seqlens=seen)
        out = torch.cat([out, step[:, :, None]], dim=2)
    assert_same_bits(out, seqfuse.causal_conv1d(x, **inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["0", "1"])
def test_cuda_graph_replays_with_new_values(setting):
    step = make_step("cuda", slots=5, state_indices=[0, 1, 2], cache_seqlens=[0, 0, 0])
    seqfuse.causal_conv1d_update(**step)
    graph = torch.cuda.CUDAGraph()
    with seqfuse.override_settings(check=setting), torch.cuda.graph(graph):
        out = seqfuse.causal_conv1d_update(**step)
    for slots in ([4, -1, 1], [1, 3, 0]):
        step["x"].normal_()
        step["cache_seqlens"] += 3
        step["state_indices"].copy_(torch.tensor(slots))
        state = step["state"].clone()
        graph.replay()
        assert_same_bits(out, check(step | {"state": state}))
        assert_same_bits(step["state"], state, "state")


@pytest.mark.gpu
@pytest.mark.sanitize
def test_gpu_treats_a_slot_past_the_end_as_padding():
    step = make_step("cuda", state_indices=[3, 2**31 - 1, 1], cache_seqlens=[0, 0, -7])
    before = step["state"].clone()
    out = seqfuse.causal_conv1d_update(**step)
    assert not out[:2].any()
    assert out[2].isfinite().all()
    assert_same_bits(step["state"][::2], before[::2])


def test_runs_under_autograd_and_refuses_backward(device):
    step = make_step(device)
    step["weight"].requires_grad_()
    out = seqfuse.causal_conv1d_update(**step)
    assert not step["state"].requires_grad
    with pytest.raises(NotImplementedError, match="causal_conv1d_update has no gradient"):
        out.sum().backward()


def test_numpy_state_is_updated_in_place():
    step = make_step("cpu")
    arrays = all_changed(step, lambda each: each.clone().numpy())
    assert_same_bits(torch.from_numpy(seqfuse.causal_conv1d_update(**arrays)), check(step))
    assert_same_bits(torch.from_numpy(arrays["state"]), step["state"])
