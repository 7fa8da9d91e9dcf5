"""mamba_ssm's language model: its blocks, its checkpoints and generation."""

import copy
import importlib
import json
import types

import pytest
import torch
from torch.nn import functional

import seqfuse
from helpers import signature_of, widen
from seqfuse.reference.mamba import mamba
from seqfuse.reference.mamba2 import mamba2

MAMBA2 = {"layer": "Mamba2", "headdim": 16, "d_state": 16}
ATTENTION = {"num_heads": 4, "num_heads_kv": 2, "head_dim": 16, "causal": True}
EXTRAS = {"rotary_emb_dim": 8, "d_conv": 3, "mlp_dim": 200}
CONFIGS = {
    "hybrid": {"attn_layer_idx": [1], "attn_cfg": ATTENTION | EXTRAS},
    "bare_hybrid": {"attn_layer_idx": [0], "attn_cfg": ATTENTION},
    "mamba": {},
    "mamba2": {"ssm_cfg": MAMBA2, "tie_embeddings": False},
    "layer_norm_and_mlp": {"rms_norm": False, "d_intermediate": 40},
    "unfused": {"fused_add_norm": False, "residual_in_fp32": False, "d_intermediate": 40},
}


@pytest.fixture
def package(peers):
    names = ("models.mixer_seq_simple", "models.config_mamba", "modules.block", "utils.generation")
    return types.SimpleNamespace(**{name.split(".")[1]: importlib.import_module(f"mamba_ssm.{name}") for name in names})


@pytest.fixture
def build(package):
    @torch.no_grad()
    def build(device="cpu", **options):
        config = package.config_mamba.MambaConfig(**{"d_model": 32, "n_layer": 2, "vocab_size": 45} | options)
        model = package.mixer_seq_simple.MambaLMHeadModel(config, device=device)
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
            elif "out_proj" in name or "conv1d" in name:
                parameter.mul_(4)  # so that the context, and not the last token's embedding, decides the next token
        return model

    return build


def plain_attention(x, weights):
    """With ATTENTION's sizes, and with EXTRAS if it has their weights."""
    projected = functional.linear(x, weights["in_proj.weight"], weights["in_proj.bias"])
    qkv, (value, gate) = projected[..., :128], projected[..., 128:].tensor_split(2, dim=-1)
    if "conv1d.weight" in weights:
        qkv = functional.conv1d(functional.pad(qkv.mT, (2, 0)), weights["conv1d.weight"], groups=128).mT
        qkv = qkv + weights["conv1d.bias"]
    q, k, v = qkv.unflatten(2, (8, 16)).transpose(1, 2).split([4, 2, 2], dim=1)
    if "conv1d.weight" in weights:
        positions, pairs = (torch.arange(count).to(x) for count in (x.shape[1], 4))
        turns = torch.exp(1j * positions[:, None] * 10000 ** (-pairs / 4))
        turned = (torch.complex(each[..., :4], each[..., 4:8]) * turns for each in (q, k))
        q, k = (torch.cat((z.real, z.imag, each[..., 8:]), dim=3) for z, each in zip(turned, (q, k), strict=True))
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)
    out = torch.cat((out, value * functional.silu(gate)), dim=2)
    return functional.linear(out, weights["out_proj.weight"], weights["out_proj.bias"])


def plain_logits(config, weights, tokens):
    """The model as a stack of ordinary pre-norm residual layers."""

    def below(prefix):
        return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}

    def norm(x, prefix):
        function = functional.rms_norm if config.rms_norm else functional.layer_norm
        return function(x, x.shape[-1:], **below(prefix), eps=1e-5)

    x = weights["backbone.embedding.weight"][tokens]
    for index in range(config.n_layer):
        block = f"backbone.layers.{index}."
        normalised, mixer = norm(x, block + "norm."), below(block + "mixer.")
        if index in config.attn_layer_idx:
            x = x + plain_attention(normalised, mixer)
        else:
            x = x + (mamba2(normalised, mixer, headdim=16) if config.ssm_cfg else mamba(normalised, mixer))
        if config.d_intermediate:
            value, gate = (norm(x, block + "norm2.") @ weights[block + "mlp.fc1.weight"].T).chunk(2, dim=-1)
            x = x + (value * functional.silu(gate)) @ weights[block + "mlp.fc2.weight"].T
    head = weights["backbone.embedding.weight" if config.tie_embeddings else "lm_head.weight"]
    return norm(x, "backbone.norm_f.") @ head.T


def greedy(model, tokens, length):
    """Generation with no cache."""
    while tokens.shape[1] < length:
        tokens = torch.cat((tokens, model(tokens).logits[:, -1:].argmax(dim=-1)), dim=1)
    return tokens


def test_signatures(package):
    model = package.mixer_seq_simple.MambaLMHeadModel
    assert signature_of(model) == "config initializer_cfg device dtype"
    assert signature_of(model.forward) == "self input_ids position_ids inference_params num_last_tokens=0 mixer_kwargs"
    assert signature_of(model.generate).startswith("self input_ids max_length top_k=1 top_p=0.0 min_p=0.0 temperature=")
    assert signature_of(package.block.Block.forward) == "self hidden_states residual inference_params mixer_kwargs"


@pytest.mark.parametrize("kind", CONFIGS)
def test_logits_and_gradients_match_float64(build, device, kind):
    model, tokens = build(device, **CONFIGS[kind]), torch.randint(45, (2, 11), device=device)
    weights = {name: widen(value).requires_grad_() for name, value in model.named_parameters()}
    actual, exact = model(tokens).logits, plain_logits(model.config, weights, tokens)
    assert actual.shape == (2, 11, 48)
    upstream = torch.randn_like(actual)
    actual = actual, *torch.autograd.grad(actual, list(model.parameters()), upstream)
    exact = exact, *torch.autograd.grad(exact, list(weights.values()), upstream.double())
    for name, ours, theirs in zip(("logits", *weights), actual, exact, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm(), name


def test_initialisation(package):
    config = package.config_mamba.MambaConfig(d_model=64, n_layer=2, d_intermediate=128, ssm_cfg={"bias": True})
    model = package.mixer_seq_simple.MambaLMHeadModel(config).requires_grad_(False)
    block = model.backbone.layers[0]
    assert model.lm_head.weight is model.backbone.embedding.weight
    assert model.lm_head.weight.shape == (50280, 64)
    assert float(model.lm_head.weight.std()) == pytest.approx(0.02, rel=0.01)
    for writer in (block.mixer.out_proj, block.mlp.fc2):
        assert float(writer.weight.abs().max()) == pytest.approx((128 * 4) ** -0.5, rel=0.01)
    assert not block.mixer.in_proj.bias.any()
    assert (block.mixer.dt_proj.bias < -2).all()


@torch.no_grad()
def test_a_prompt_in_pieces_equals_the_whole_until_the_cache_is_full(package, build, device):
    model, tokens = build(device, **CONFIGS["hybrid"]), torch.randint(45, (2, 9), device=device)
    cache, pieces = package.generation.InferenceParams(9, 2), []
    cache.key_value_memory_dict = model.allocate_inference_cache(2, 9)
    for piece in tokens.split([2, 1, 6], dim=1):
        pieces.append(model(piece, inference_params=cache).logits)
        cache.seqlen_offset += piece.shape[1]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(tokens).logits, rtol=1e-3, atol=1e-4)
    with pytest.raises(ValueError, match="^inference_params: got a cache of 9 tokens, expected at least 10"):
        model(tokens[:, :1], inference_params=cache)


class TestCheckpoints:
    def test_a_round_trip_keeps_the_weights_tied_and_the_decay_exact(self, build, tmp_path):
        model = build()
        model.save_pretrained(tmp_path / "new")
        loaded = type(model).from_pretrained(str(tmp_path / "new"), dtype=torch.bfloat16)
        assert loaded.config == model.config
        assert loaded.lm_head.weight is loaded.backbone.embedding.weight
        for name, value in loaded.state_dict().items():
            assert value.dtype == (torch.float32 if name.endswith(("A_log", ".D")) else torch.bfloat16)
            assert torch.equal(value, model.state_dict()[name].to(value.dtype))

    def test_a_hub_name_goes_to_the_hub_s_client(self, build, tmp_path, monkeypatch):
        hub = pytest.importorskip("huggingface_hub")
        model = build()
        model.save_pretrained(tmp_path / "owner" / "model")
        monkeypatch.setitem(vars(hub), "hf_hub_download", lambda name, file: str(tmp_path / name / file))
        assert torch.equal(type(model).from_pretrained("owner/model").lm_head.weight, model.lm_head.weight)

    def test_what_is_not_such_a_checkpoint(self, package, build, tmp_path):
        load = package.mixer_seq_simple.MambaLMHeadModel.from_pretrained
        with pytest.raises(FileNotFoundError, match="^model_name: got "):
            load(tmp_path / "missing")
        (tmp_path / "config.json").write_text(json.dumps({"d_model": 8, "model_type": "mamba"}))
        with pytest.raises(ValueError, match="got a config with model_type, .* loads through transformers"):
            load(tmp_path)
        with pytest.raises(NotImplementedError, match="got 'Mamba3'"):
            build(ssm_cfg={"layer": "Mamba3"})


class TestGeneration:
    @pytest.mark.parametrize("kind", ["mamba", "mamba2", "hybrid", "bare_hybrid"])
    @pytest.mark.parametrize("cg", [False, True])
    def test_greedy_equals_running_the_whole_text_each_time(self, build, device, kind, cg):
        model = build(device, **CONFIGS[kind])
        recurrent_layers = 2 - len(model.config.attn_layer_idx)
        # The second call reuses a graph, and the later ones must not.
        for batch, prompt, length in ((2, 5, 12), (2, 1, 8), (2, 3, 14), (3, 4, 8)):
            tokens = torch.randint(45, (batch, prompt), device=device)
            with seqfuse.record_calls() as calls:
                out = model.generate(tokens, length, cg=cg, return_dict_in_generate=True, output_scores=True)
            assert torch.equal(out.sequences, greedy(model, tokens, length))
            expected = model(out.sequences).logits[:, prompt - 1 : -1]
            torch.testing.assert_close(torch.stack(out.scores, dim=1), expected, rtol=1e-3, atol=1e-4)
            steps = sum(call.op == "selective_state_update" for call in calls) // recurrent_layers
            assert steps <= 2 if cg and device == "cuda" else steps >= length - prompt - 1

    @pytest.mark.gpu
    def test_a_graph_follows_new_weights_and_autocast_and_does_not_stop_a_copy(self, build):
        model, tokens = build("cuda"), torch.randint(45, (2, 4), device="cuda")
        model.generate(tokens, 10, cg=True)
        model.load_state_dict(build("cuda").state_dict(), assign=True)
        for autocast in (False, True, True):
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                assert torch.equal(model.generate(tokens, 10, cg=True), copy.deepcopy(model).generate(tokens, 10))

    def test_teaching_stopping_streaming_and_a_vocabulary_s_padding(self, build):
        model, tokens = build(), torch.tensor([[1, 2], [3, 4]])
        teacher = torch.tensor([[1, 2, 7, 9, 7, 5], [3, 4, 8, 7, 7, 5]])
        pieces = []
        streamer = types.SimpleNamespace(put=pieces.append, end=lambda: pieces.append(None))
        out = model.generate(tokens, 9, teacher_outputs=teacher, eos_token_id=7, streamer=streamer)
        assert torch.equal(out, teacher[:, :5])
        assert pieces.pop() is None
        assert torch.equal(torch.cat(pieces, dim=1), out)
        assert torch.equal(model.generate(tokens, 9, teacher_outputs=teacher), greedy(model, teacher, 9))
        assert model.generate(tokens, 20, top_k=0, vocab_size=5).max() < 5

    def test_a_repetition_penalty_scales_the_tokens_so_far_towards_less_likely(self, package):
        def model(tokens, **_):
            return types.SimpleNamespace(logits=torch.tensor([[[4.0, 3.0, -1.0, 2.5]]]))

        out = package.generation.decode(torch.tensor([[2]]), model, 5, repetition_penalty=2.0)
        assert out.sequences.tolist() == [[2, 0, 1, 3, 0]]

    @pytest.mark.parametrize(
        ("options", "weights"),
        [
            ({"top_k": 0}, [1, 8, 4, 2]),
            ({"top_k": 9, "temperature": 0.5}, [1, 64, 16, 4]),
            ({"top_k": 2}, [0, 8, 4, 0]),
            ({"top_k": 0, "top_p": 0.85}, [0, 8, 4, 2]),
            ({"top_k": 0, "min_p": 0.4}, [0, 8, 4, 0]),
        ],
    )
    def test_sampling(self, package, options, weights):
        logits = torch.tensor([1.0, 8, 4, 2]).log().expand(20000, 4)
        shares = package.generation.sample(logits, **options).bincount(minlength=4) / 20000
        torch.testing.assert_close(shares, torch.tensor(weights) / sum(weights), rtol=0.25, atol=0)
        assert (shares - torch.tensor(weights) / sum(weights)).abs().max() < 0.015

    @pytest.mark.parametrize(
        "options", [{"max_length": 1}, {"temperature": 0}, {"top_p": 1.5}, {"repetition_penalty": 0}], ids=str
    )
    def test_bad_options(self, build, options):
        with pytest.raises(ValueError, match=f"^{next(iter(options))}: got "):
            build().generate(torch.tensor([[1, 2]]), **{"max_length": 4, "top_k": 0} | options)
