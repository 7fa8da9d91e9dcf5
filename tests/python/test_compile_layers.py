"""The layers, and the other packages' names, under torch.compile and in CUDA graphs."""

import pytest
import torch

from compile_cases import Dispatched, assert_compiles, copies, observe
from helpers import assert_same_bits, randn
from seqfuse import nn

WIDTH = 32
MIXERS = {
    "Mamba": lambda **where: nn.Mamba(WIDTH, d_state=4, **where),
    "Mamba2": lambda **where: nn.Mamba2(WIDTH, d_state=16, headdim=16, **where),
    "GatedDeltaNet": lambda **where: nn.GatedDeltaNet(WIDTH, num_heads=2, head_dim=8, **where),
}
LAYERS = MIXERS | {
    "RMSNorm": lambda **where: nn.RMSNorm(WIDTH, **where),
    "LayerNorm": lambda **where: nn.LayerNorm(WIDTH, **where),
}


def where(device):
    return {"device": device, "dtype": torch.float32 if device == "cpu" else torch.bfloat16}


def tokens(device, *shape):
    return randn(*shape, WIDTH, **where(device))


def assert_close(actual, expected):
    """A compiler orders sums and rounds intermediates its own way: relative to the largest value, a few epsilons."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    error = (actual.double() - expected.double()).abs().max()
    assert error <= (0.04 if actual.is_cuda else 1e-5) * expected.double().abs().max()


def padding_mask(device, length):
    mask = torch.ones(3, length, dtype=torch.int64, device=device)
    mask[0, :2] = mask[1, 3] = mask[1, -1] = 0
    return mask


@pytest.mark.parametrize("name", LAYERS)
def test_one_graph_trains_at_every_length(name, device):
    calls = [(tokens(device, 3, length).requires_grad_(),) for length in (70, 131)]
    assert_compiles(LAYERS[name](**where(device)), *calls, compare=assert_close)


@pytest.mark.parametrize("name", MIXERS)
def test_prefill_and_a_step_compile_and_move_the_cache_on(name, device):
    layer = MIXERS[name](**where(device))

    def generate(prompt, token, cache):
        return layer(prompt, cache), layer.step(token, cache)

    with torch.no_grad():
        assert_compiles(generate, (tokens(device, 3, 6), tokens(device, 3), layer.new_cache(3)), compare=assert_close)


@pytest.mark.parametrize("name", MIXERS)
def test_training_from_a_cache_compiles_with_a_padding_mask(name, device):
    """The backward pass needs the cache as it was, and never reads the padding."""
    layer, x = MIXERS[name](**where(device)), tokens(device, 3, 7)
    options = {} if name == "Mamba" else {"mask": padding_mask(device, 7)}
    if options:
        x.masked_fill_(options["mask"][..., None] == 0, torch.nan)
    cache = layer.new_cache(3)
    given = x.requires_grad_(), type(cache)(*map(torch.randn_like, cache))

    def compare(actual, expected):
        assert torch.equal(actual.isnan(), expected.isnan())
        assert_close(actual.nan_to_num(), expected.nan_to_num())

    if device == "cuda" or name == "Mamba2":  # only Inductor would drop a plain copy, so one layer serves for the mask
        assert_compiles(lambda x, cache: layer(x, cache, **options), given, compare=compare)
    with Dispatched() as dispatched:
        layer(*given, **options)
    assert sum(each._opname == "snapshot" for each, _ in dispatched.calls) == (4 if "Delta" in name else 2)


@pytest.mark.parametrize("name", ["Mamba", "Mamba2"])
def test_recompute_saves_memory_under_a_compiler_too(name):
    def saved_bytes(recompute):
        torch.compiler.reset()
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        layer = torch.compile(MIXERS[name](recompute=recompute), fullgraph=True, backend="aot_eager")
        x = tokens("cpu", 1, 256).requires_grad_()
        layer(x)  # compiles it
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            layer(x)
        return sum(storages.values())

    assert saved_bytes(False) - saved_bytes(True) >= 256 * 2 * WIDTH * 4  # the convolution's output at least


@pytest.mark.parametrize("name", MIXERS)
def test_a_layer_exports_with_a_dynamic_batch_and_length(name):
    layer = MIXERS[name]()
    sizes = {0: torch.export.Dim("batch", min=2), 1: torch.export.Dim("length", min=2)}
    program = torch.export.export(layer, (tokens("cpu", 2, 6),), dynamic_shapes=(sizes,))
    x = tokens("cpu", 3, 70)
    assert_close(program.module()(x), layer(x))


def test_the_other_packages_functions_compile(device, peers):
    from causal_conv1d import causal_conv1d_fn, causal_conv1d_update
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
    from mamba_ssm.ops.selective_scan_interface import mamba_inner_fn, selective_scan_fn
    from mamba_ssm.ops.triton import ssd_combined
    from mamba_ssm.ops.triton.layer_norm import layer_norm_fn
    from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn
    from mamba_ssm.ops.triton.selective_state_update import selective_state_update

    def everything(x, w, A, heads, conv_state, ssm_state, xz, projected, packed):
        B, rate, step = x[:, :4], A[:2, 0], heads[..., 0]
        ids = torch.zeros(1, 6, dtype=torch.int32, device=device)
        return (
            causal_conv1d_fn(x, w, activation="silu", return_final_states=True),
            causal_conv1d_update(x[..., 0], conv_state, w),
            selective_scan_fn(x, x, A, B, B, delta_softplus=True, return_last_state=True),
            selective_state_update(ssm_state, x[..., 0], x[..., 0], A, B[..., 0], B[..., 0], dt_softplus=True),
            mamba_inner_fn(xz, w[:, None], None, w.repeat(2, 2)[:12], w, w.T, None, A),
            ssd_combined.mamba_chunk_scan_combined(
                heads, step, rate, heads, heads, 64, seq_idx=ids, cu_seqlens=packed, return_varlen_states=True
            ),
            ssd_combined.mamba_split_conv1d_scan_combined(
                projected, w.repeat(4, 1), None, None, rate, None, 64, headdim=8
            ),
            chunk_gated_delta_rule(heads, heads, heads, None, None, use_qk_l2norm_in_kernel=True),
            fused_recurrent_gated_delta_rule(
                heads, heads, heads, output_final_state=True, use_qk_l2norm_in_kernel=True
            ),
            layer_norm_fn(heads, None, None, heads, prenorm=True, residual_in_fp32=True),
            rmsnorm_fn(heads, None, None, heads),
        )

    shapes = (1, 8, 6), (8, 4), (1, 6, 2, 8), (1, 8, 3), (1, 8, 4), (1, 16, 6), (1, 6, 50)
    x, w, *others = (randn(*shape, **where(device)) for shape in shapes)
    given = x, w, -torch.rand(8, 4, device=device), *others, torch.tensor([0, 6], device=device)
    assert_compiles(everything, given, compare=assert_close)


def test_the_other_packages_layers_compile_with_their_caches(device, peers):
    from fla.layers import GatedDeltaNet
    from fla.modules import FusedRMSNormGated, ShortConvolution
    from mamba_ssm import Mamba, Mamba2
    from mamba_ssm.utils.generation import InferenceParams

    mixers = Mamba(WIDTH, 4, layer_idx=0, **where(device)), Mamba2(WIDTH, 16, headdim=16, layer_idx=1, **where(device))
    delta = GatedDeltaNet(WIDTH, head_dim=8, num_heads=2, **where(device))
    conv, norm = ShortConvolution(WIDTH, 4, **where(device)), FusedRMSNormGated(WIDTH, **where(device))

    def everything(x):
        params = InferenceParams(8, 3)
        outputs = [mixer(x, inference_params=params) for mixer in mixers]
        return outputs, params.key_value_memory_dict, delta(x), conv(x, output_final_state=True), norm(x, x)

    with torch.no_grad():
        assert_compiles(everything, (tokens(device, 3, 6),), compare=assert_close)


def captured(function, *arguments):
    """Captures function(*arguments) on copies, gives those the arguments' values, and returns a replay's results."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        function(*copies(arguments))
        torch.cuda.synchronize()
    static, graph = [torch.zeros_like(each) for each in arguments], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function(*static)
    for target, source in zip(static, arguments, strict=True):
        target.copy_(source)
    graph.replay()
    return *results, *static


def assert_replays(function, *arguments, compare=assert_same_bits):
    replayed = captured(function, *arguments)
    for actual, expected in zip(replayed, (*function(*arguments), *arguments), strict=True):
        compare(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_a_cuda_graph_replays_both_passes(name):
    layer = LAYERS[name](**where("cuda"))

    def train(x):
        x = x.detach().requires_grad_()
        out = layer(x)
        return out.detach(), *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])

    assert_replays(train, tokens("cuda", 3, 200))


@pytest.mark.gpu
@pytest.mark.parametrize("name", MIXERS)
@torch.no_grad()
def test_a_cuda_graph_replays_prefill_and_a_step(name):
    layer = MIXERS[name](**where("cuda"))
    cache = layer.new_cache(3)

    def generate(prompt, token, mask, *states):
        options = {} if name == "Mamba" else {"mask": mask}
        return layer(prompt, type(cache)(*states), **options), layer.step(token, type(cache)(*states))

    given = tokens("cuda", 3, 70), tokens("cuda", 3), padding_mask("cuda", 70), *cache
    assert_replays(generate, *given, compare=assert_close)


@pytest.mark.gpu
def test_inductors_own_cuda_graphs_train_a_layer():
    torch.compiler.reset()
    layer = MIXERS["Mamba2"](**where("cuda"))
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):  # a warm-up, the capture and a replay
        given = (tokens("cuda", 3, 70).requires_grad_(),)
        for actual, expected in zip(observe(compiled, given), observe(layer, given), strict=True):
            assert_close(actual, expected)
