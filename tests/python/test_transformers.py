"""transformers' models on seqfuse, against the same models on transformers' own PyTorch code."""

import contextlib
import dataclasses
import json
import math
import os
import sys

import pytest
import torch
from torch.nn import functional

transformers = pytest.importorskip("transformers")

import seqfuse  # noqa: E402
from environments import Environment  # noqa: E402
from model_cases import MODELS, assert_agree, build, errors, greedy, logits_and_gradients, padded_batch  # noqa: E402
from seqfuse.cli import bench_models, main  # noqa: E402
from seqfuse.cli.bench_models.switch import without_seqfuse  # noqa: E402
from seqfuse.compat.mamba_ssm.ops.selective_scan_interface import mamba_inner_ref  # noqa: E402


@contextlib.contextmanager
def on_plain_pytorch(model):
    """In training, two fallbacks differ from the fused functions, and get the fused meaning here. Attention is eager,
    since sdpa leaves out softcap and sinks."""
    module = sys.modules[type(model).__module__]

    def grouped_norm(norm, x, gate):
        groups = (x.float() * functional.silu(gate.float())).unflatten(-1, (model.config.n_groups, -1))
        return norm.weight * functional.rms_norm(groups, groups.shape[-1:], eps=norm.variance_epsilon).flatten(-2)

    with without_seqfuse(model, "eager"), pytest.MonkeyPatch.context() as patch, seqfuse.record_calls() as calls:
        if model.training and model.config.model_type == "falcon_mamba":  # delta's norm follows its projection
            patch.setattr(module, "mamba_inner_fn", mamba_inner_ref)
        if model.training and model.config.model_type == "mamba2":  # the gated norm is by group
            patch.setattr(module.MambaRMSNormGated, "forward", grouped_norm)
        yield
    assert not calls


@pytest.mark.parametrize("family", MODELS)
def test_logits_gradients_and_generation_on_padded_batches(family, device):
    model, left, right = build(family, device), padded_batch("left", device), padded_batch("right", device)
    with seqfuse.record_calls() as calls:
        inference, (text, steps) = logits_and_gradients(model, *left), greedy(model, *left)
        training = logits_and_gradients(model.train(), *right)
    assert MODELS[family][2] <= {call.op for call in calls}
    with on_plain_pytorch(model):
        assert_agree(training, logits_and_gradients(model, *right))
    with on_plain_pytorch(model.eval()):
        assert_agree(inference, logits_and_gradients(model, *left))
        expected_text, expected_steps = greedy(model, *left)
    assert torch.equal(text, expected_text)
    assert_agree(steps, expected_steps)


@pytest.mark.gpu
@pytest.mark.parametrize("family", MODELS)
def test_bfloat16_is_as_close_to_float32_as_without(family):
    """16-bit tensors have kernels of their own. Rounding may change a greedy choice, so the steps are taught."""
    model, left, right = build(family, "cuda"), padded_batch("left", "cuda", 150), padded_batch("right", "cuda", 150)

    @torch.no_grad()
    def taught_steps(tokens, mask):
        out = model(tokens[:, :-4], attention_mask=mask[:, :-4], use_cache=True)
        key, logits = "past_key_values" if "past_key_values" in out else "cache_params", []
        for end in range(tokens.shape[1] - 3, tokens.shape[1] + 1):
            seen = mask[:, :end] if key == "past_key_values" else None
            logits.append(
                model(tokens[:, end - 1 : end], attention_mask=seen, use_cache=True, **{key: out[key]}).logits
            )
        return torch.stack(logits).float()

    def results(way):
        with way(model.train()):
            training = logits_and_gradients(model, *right)
        with way(model.eval()):
            logits, steps = logits_and_gradients(model, *left)["logits"], taught_steps(*left)
        gradients = torch.cat([value.flatten() for name, value in training.items() if name != "logits"])
        return {"training": training["logits"], "gradients": gradients, "inference": logits, "steps": steps}

    model.bfloat16().float()
    exact = results(on_plain_pytorch)
    model.bfloat16()
    with seqfuse.record_calls() as calls:
        ours = errors(results(contextlib.nullcontext), exact)
    assert MODELS[family][2] <= {call.op for call in calls}
    plain = errors(results(on_plain_pytorch), exact)
    assert all(ours[name] <= 2 * plain[name] < 0.5 for name in exact), (ours, plain)


# A user's script: it names neither seqfuse's integration nor compat.enable().
THROUGH_SHIMS = """
import json, sys, torch, transformers, seqfuse

device, report = sys.argv[1], {}
torch.manual_seed(0)
tokens = torch.randint(48, (2, 90), device=device)
mask = (torch.arange(90, device=device) >= torch.tensor([[0], [17]], device=device)).long()
sizes = dict(vocab_size=48, hidden_size=64, num_hidden_layers=2, eos_token_id=None, pad_token_id=0)

def run(name, model, mask):
    model.zero_grad()
    with seqfuse.record_calls() as calls:
        logits = model(tokens, attention_mask=mask, use_cache=False).logits.float()[mask.bool()]
        logits.square().sum().backward()
        model.generate(tokens, attention_mask=mask, max_new_tokens=2)
    report.setdefault(name, {})["ops"] = sorted({call.op for call in calls})
    return logits.detach(), torch.cat([each.grad.flatten() for each in model.parameters()]).float()

run("mamba", transformers.MambaForCausalLM(transformers.MambaConfig(**sizes)).to(device), mask)
if device == "cuda":
    sizes |= dict(head_dim=64, intermediate_size=32, sliding_window=40)
    sizes |= dict(attn_logit_softcapping=1.0, initializer_range=0.1)
    model = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes)).to(device, torch.float16)
    for padding in (mask, torch.ones_like(mask)):
        model.set_attn_implementation("eager")
        expected = run("eager", model, padding)
        for name in ("flash_attention_2", "flash_attention_3"):
            model.set_attn_implementation(name)
            errors = [float((a - b).norm() / b.norm()) for a, b in zip(run(name, model, padding), expected)]
            report[name].setdefault("errors", []).extend(errors)
print(json.dumps(report))
"""


def test_unchanged_code_reaches_seqfuse_through_the_shims(device, tmp_path):
    environment = Environment(tmp_path)
    environment.shims("install")
    report = json.loads(environment.output("-c", THROUGH_SHIMS, device).splitlines()[-1])
    assert set(report["mamba"]["ops"]) == MODELS["mamba"][2]
    for name in ("flash_attention_2", "flash_attention_3") if device == "cuda" else ():
        assert (report["eager"]["ops"], set(report[name]["ops"])) == ([], MODELS["gemma2"][2])
        assert all(error < 1e-2 for error in report[name]["errors"]), report[name]


PASSAGE = (
    "The harbour was quiet when the first boats came back. The crews tied up, sorted the catch into crates and carried "
    "them to the market, where the buyers were already waiting. By noon the stalls were empty, and the nets had been "
    "hung out to dry in the sun."
)


def test_pretrained_gpt2_gives_sdpa_s_text_and_perplexity(device):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "openai-community/gpt2", attn_implementation="seqfuse", dtype=torch.float32
        ).to(device)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs GPT-2 from the Hugging Face Hub: {str(error).splitlines()[0]}")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer(["The capital of France is", "Once upon a time, in a small town,"], padding=True)
    prompts = {name: torch.tensor(value, device=device) for name, value in prompts.items()}
    passage = tokenizer(PASSAGE, return_tensors="pt").input_ids.to(device)

    @torch.no_grad()
    def run():
        with seqfuse.record_calls() as calls:
            text = tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=16, do_sample=False))
            return text, math.exp(model(passage, labels=passage).loss), len(calls)

    text, perplexity, calls = run()
    model.set_attn_implementation("sdpa")
    assert run() == (text, pytest.approx(perplexity, rel=1e-5), 0)
    assert calls == 12 * 17
    assert 10 < perplexity < 60


class TestBenchModels:
    def test_it_times_each_pass_and_names_the_operators(self, device, capsys, monkeypatch, peers):
        tiny = {"vocab_size": 48, "hidden_size": 64, "num_hidden_layers": 4, "intermediate_size": 32}
        for name, model in bench_models.MODELS.items():
            sizes = {"prompt": {device: (2, 9)}, "training": {device: (1, 5)}}
            heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1} if name == "qwen3-next" else {}
            small = dataclasses.replace(model, config=model.config | tiny | heads, **sizes)
            monkeypatch.setitem(bench_models.MODELS, name, small)
        assert main(["bench-models", "--device", device, "--seconds", "0"]) == 0
        rows = [line.replace(",", "").split() for line in capsys.readouterr().out.splitlines()[4:]]
        operators = {(row[0], row[2]): row[11:] for row in rows}
        assert len(operators) == 9
        assert operators["llama", "train"] == ["attention"]
        assert operators["mamba", "decode"] == ["causal_conv1d_update", "selective_state_update"]
        assert operators["qwen3-next", "prefill"] == ["attention", "causal_conv1d", "delta_rule"]

    @pytest.mark.parametrize("flags", [["gpt2"], ["--seconds", "nan"], ["--threads", "0"]], ids=str)
    def test_bad_flags(self, flags, capsys):
        assert main(["bench-models", *flags]) == 2
        assert flags[-1] in capsys.readouterr().err
