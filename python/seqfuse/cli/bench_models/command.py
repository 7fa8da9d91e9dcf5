"""`seqfuse bench-models`, from checked flags to its table."""

import argparse
import contextlib
import copy
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import seqfuse
from seqfuse._text import format_seconds
from seqfuse.cli.bench_models.models import MODELS, Model
from seqfuse.cli.bench_models.switch import import_on_seqfuse, without_seqfuse
from seqfuse.cli.machine import check_gpu, default_device, describe_machine, hardware, use_threads

_DECODE_STEPS = 4  # in one sample
_ROW = "{:<19} {:<8} {:>9} {:>10} {:>10} {:>8}  {}"

# Does a sample's set-up, and returns the call to time.
Pass = Callable[[], Callable[[], object]]


def run(arguments: argparse.Namespace) -> int:
    check_gpu(arguments.device)
    use_threads(arguments.threads)
    device = arguments.device or default_device()
    dtype = arguments.dtype or ("bfloat16" if device == "cuda" else "float32")
    machine = describe_machine(device)
    print(f"seqfuse {machine['seqfuse']}, torch {machine['torch']} and transformers {transformers.__version__}")
    print(f"{dtype} on {hardware(machine)}; a decode time is for one token of each sequence\n")
    print(_ROW.format("model", "pass", "tokens", "without", "seqfuse", "ratio", "operators"))
    for name in arguments.models or MODELS:
        _time_model(name, MODELS[name], device, getattr(torch, dtype), arguments.seconds)
    return 0


def _time_model(name: str, spec: Model, device: str, dtype: torch.dtype, seconds: float) -> None:
    torch.manual_seed(0)
    module = import_on_seqfuse(spec.family)
    config = getattr(module, f"{spec.prefix}Config")(**spec.config, attn_implementation="seqfuse")
    with torch.device(device):
        model = getattr(module, f"{spec.prefix}ForCausalLM")._from_config(config, dtype=dtype)
    name = f"{name} ({model.num_parameters() / 1e6:.0f}M)"
    for label, prepare, shape, calls_per_run in (
        ("prefill", _prefill, spec.prompt[device], 1),
        ("decode", _decode, spec.prompt[device], _DECODE_STEPS),
        ("train", _train, spec.training[device], 1),
    ):
        tokens = torch.randint(config.vocab_size, shape, device=device)
        (theirs, ours), operators = _compare(model, prepare(model, tokens), seconds)
        times = (format_seconds(each / calls_per_run) for each in (theirs, ours))
        size = f"{shape[0]} x {shape[1]}"
        print(_ROW.format(name, label, size, *times, f"{theirs / ours:.2f}x", ", ".join(operators)), flush=True)


def _compare(model: Any, set_up: Pass, seconds: float) -> tuple[list[float], list[str]]:
    """The median times without and with seqfuse, which take turns so that they meet the same disturbances."""

    def sample(with_seqfuse: int) -> float:
        call = set_up()
        with contextlib.nullcontext() if with_seqfuse else without_seqfuse(model):
            _wait_for(model.device)
            start = time.perf_counter()
            call()
            _wait_for(model.device)
            return time.perf_counter() - start

    with seqfuse.record_calls() as calls:  # the warm-up
        sample(False)
        assert not calls, "seqfuse ran in the model that is meant to go without"
        sample(True)
    samples: tuple[list[float], list[float]] = ([], [])
    while not all(samples) or min(map(sum, samples)) < seconds / 2:
        for side in (0, 1) if len(samples[1]) % 2 else (1, 0):
            if not samples[side] or sum(samples[side]) < seconds:
                samples[side].append(sample(side))
    operators = {call.op.removesuffix("_forward").removesuffix("_backward") for call in calls}
    return [statistics.median(each) for each in samples], sorted(operators)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def _prefill(model: Any, tokens: Tensor) -> Pass:
    model.eval()
    return lambda: torch.no_grad()(lambda: model(tokens, use_cache=True, logits_to_keep=1))


@torch.no_grad()
def _decode(model: Any, tokens: Tensor) -> Pass:
    """Greedy steps from a copy of the prompt's cache. Each sample has the same lengths, since cuDNN takes tens of
    milliseconds to plan for a new one."""
    prompt = model.eval()(tokens, use_cache=True, logits_to_keep=1)
    key = "past_key_values" if "past_key_values" in prompt else "cache_params"

    @torch.no_grad()
    def steps(cache: Any) -> None:
        logits = prompt.logits
        for _ in range(_DECODE_STEPS):
            logits = model(logits.argmax(dim=-1), use_cache=True, **{key: cache}).logits

    return lambda: functools.partial(steps, copy.deepcopy(prompt[key]))


def _train(model: Any, tokens: Tensor) -> Pass:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return lambda: step
