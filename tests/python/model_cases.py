"""Small transformers models with random weights, and padded batches for them."""

import torch

import seqfuse
from seqfuse.cli.bench_models.switch import import_on_seqfuse

VOCABULARY = 48

_DECODER = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 32}
_MAMBA2 = {"num_heads": 4, "head_dim": 32, "state_size": 16, "chunk_size": 8}
_ATTENTION = {"attention_forward", "attention_backward"}
_CONV = {"causal_conv1d_forward", "causal_conv1d_backward", "causal_conv1d_update"}
_SCAN = _CONV | {"selective_scan_forward", "selective_scan_backward", "selective_state_update"}
_SSD = _CONV | {"ssd_forward", "ssd_backward", "selective_state_update"}
_DELTA = _CONV | {"delta_rule_forward", "delta_rule_backward", "delta_rule_step"}

# family: (its classes' prefix, its config, the operators that it must reach). Every expert serves every token, or
# rounding could send a token to another.
MODELS = {
    "llama": ("Llama", _DECODER, _ATTENTION),
    "gemma2": (
        "Gemma2",
        _DECODER | {"sliding_window": 6, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 32},
        _ATTENTION,
    ),
    "gpt_oss": (
        "GptOss",
        _DECODER | {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2},
        _ATTENTION,
    ),
    "mamba": ("Mamba", {"use_bias": True}, _SCAN),
    "falcon_mamba": ("FalconMamba", {}, _SCAN),
    "mamba2": ("Mamba2", _MAMBA2 | {"n_groups": 2}, _SSD),
    "jamba": (
        "Jamba",
        _DECODER | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "num_experts_per_tok": 2},
        _SCAN | _ATTENTION,
    ),
    "qwen3_next": (
        "Qwen3Next",
        _DECODER
        | {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 24, "linear_num_key_heads": 2}
        | {"linear_num_value_heads": 4},
        _DELTA | _ATTENTION,
    ),
}


def build(family, device, **changes):
    """With attn_implementation="seqfuse", and bound to seqfuse under the peers' names."""
    prefix, options, _ = MODELS[family]
    module = import_on_seqfuse(family)
    seqfuse.compat.disable()
    config = getattr(module, f"{prefix}Config")(
        **{"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "tie_word_embeddings": False}
        | {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None, "attn_implementation": "seqfuse"}
        | {"experts_implementation": "eager"}
        | options
        | changes
    )
    return unsettled(getattr(module, f"{prefix}ForCausalLM")(config)).to(device).eval()


@torch.no_grad()
def unsettled(model):
    """As they start, the mixers hardly weigh in the logits, attention is uniform and some states last one token."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-3, -1)
        elif name.endswith(("sinks", "dt_bias", "dt_proj.bias")):
            parameter.normal_()
        elif name.endswith("bias"):
            parameter.normal_(std=0.1)
        elif parameter.ndim > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
    return model


def padded_batch(side, device, length=21):
    """(tokens, attention_mask) of three sequences, of which one fills its row."""
    mask = torch.arange(length) < torch.tensor([[length], [length - 3], [length // 3]])
    mask = mask.flip(1) if side == "left" else mask
    return (torch.randint(1, VOCABULARY, mask.shape) * mask).to(device), mask.long().to(device)


def logits_and_gradients(model, tokens, mask, **keywords):
    """At the real tokens, for a fixed random loss."""
    logits = model(tokens, attention_mask=mask, **{"use_cache": False} | keywords).logits.float()
    logits = logits.flatten(0, 1) if mask is None else logits[mask.bool()]
    upstream = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(logits.device)
    model.zero_grad()
    logits.backward(upstream)
    return {"logits": logits.detach()} | {name: each.grad.float() for name, each in model.named_parameters()}


def errors(actual, expected):
    return {name: float((actual[name] - value).norm() / value.norm()) for name, value in expected.items()}


def assert_agree(actual, expected):
    """For two float32 runs of a model."""
    assert not {name: error for name, error in errors(actual, expected).items() if not error < 1e-4}


def greedy(model, tokens, mask, **options):
    out = model.generate(
        tokens,
        attention_mask=mask,
        max_new_tokens=6,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return out.sequences, {"logits": torch.stack(out.logits)}
