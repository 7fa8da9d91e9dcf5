"""transformers' recurrent models, on seqfuse under the peers' names."""

import importlib.util
import json
import subprocess
import sys

import pytest

# Mamba-2 has one group, since transformers' own norm ignores groups and mamba_ssm's does not.
MODELS = {
    "mamba.Mamba": {"use_bias": True},
    "mamba2.Mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 4},
    "qwen3_next.Qwen3Next": {
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_only_layers": [0, 1],
        "intermediate_size": 32,
        "head_dim": 16,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
EXPECTED_OPS = {
    "mamba.Mamba": {"selective_scan_backward", "causal_conv1d_backward", "selective_state_update"},
    "mamba2.Mamba2": {"ssd_backward", "causal_conv1d_backward", "selective_state_update"},
    "qwen3_next.Qwen3Next": {"delta_rule_backward", "causal_conv1d_backward", "delta_rule_step"},
}

# transformers binds its kernels when a model's file is first imported, so this needs a process of its own. Each model
# runs once on seqfuse, and once after its file is imported again without the peers' names, on transformers' own loops.
SCRIPT = """
import importlib, json, sys, torch, transformers, seqfuse

def run(module, name, options):
    torch.manual_seed(0)
    config = getattr(transformers, name + "Config")(vocab_size=32, hidden_size=32, num_hidden_layers=2, **options)
    model, tokens = getattr(module, name + "ForCausalLM")(config), torch.randint(32, (2, 9))
    for weight, value in model.named_parameters():
        if weight.endswith("linear_attn.A_log"):
            value.data.fill_(-2)  # as it starts, the state is gone in one token
    key = "cache_params" if "Mamba" in name else "past_key_values"
    with seqfuse.record_calls() as calls:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        with torch.no_grad():
            cache = model.eval()(tokens[:, :-1], use_cache=True)[key]
            logits = model(tokens[:, -1:], use_cache=True, **{key: cache}).logits
    return [logits, *(each.grad for each in model.parameters())], sorted({call.op for call in calls})

report = {}
for path, options in json.loads(sys.argv[1]).items():
    folder, name = path.split(".")
    seqfuse.compat.enable()
    module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    ours, ops = run(module, name, options)
    seqfuse.compat.disable()
    sys.modules.update(mamba_ssm=None, causal_conv1d=None, fla=None)
    theirs, no_ops = run(importlib.reload(module), name, options)
    del sys.modules["mamba_ssm"], sys.modules["causal_conv1d"], sys.modules["fla"]
    errors = [float((a - b).abs().max() / b.abs().max()) for a, b in zip(ours, theirs)]
    report[path] = {"ops": ops, "fallback_ops": no_ops, "errors": errors}
print(json.dumps(report))
"""


def test_models_train_and_decode_as_on_their_own_fallbacks():
    if importlib.util.find_spec("transformers") is None:
        pytest.skip("needs transformers")
    done = subprocess.run([sys.executable, "-c", SCRIPT, json.dumps(MODELS)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    for path, ops in EXPECTED_OPS.items():
        assert ops <= set(report[path]["ops"]), path
        assert report[path]["fallback_ops"] == [], path
        assert all(error < 1e-4 for error in report[path]["errors"]), (path, report[path]["errors"])
