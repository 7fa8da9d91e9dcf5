"""Sampling and generation, for any model that takes InferenceParams."""

import dataclasses
import math
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.nn._checks import expect_size

from ._steps import Steps, graph_steps


@dataclasses.dataclass
class InferenceParams:
    """Each layer keeps its states under its layer_idx. The caller advances seqlen_offset; at 0, layers start afresh."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[int, Any] = dataclasses.field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


class Generated(NamedTuple):
    sequences: Tensor  # (batch, length): the prompt and what follows
    scores: tuple[Tensor, ...] | None  # the logits of each new token


def sample(logits: Tensor, top_k: int = 1, top_p: float = 0.0, min_p: float = 0.0, temperature: float = 1.0) -> Tensor:
    """One token for each row of (batch, vocabulary). A top_k of 1 is greedy, and 0 turns any of the filters off."""
    if top_k == 1:
        return logits.argmax(dim=-1)
    if not temperature > 0:
        raise ValueError(f"temperature: got {temperature}, expected a positive number, or top_k=1")
    for name, value in (("top_p", top_p), ("min_p", min_p)):
        if not 0 <= value <= 1:
            raise ValueError(f"{name}: got {value}, expected 0 to 1")
    best, tokens = logits.topk(min(top_k, logits.shape[-1]) if top_k > 0 else logits.shape[-1])
    chances = (best.float() / temperature).softmax(dim=-1)
    dropped = chances < min_p * chances[:, :1]
    if 0 < top_p < 1:
        dropped |= chances.cumsum(dim=-1) - chances >= top_p
    return tokens.gather(-1, torch.multinomial(chances.masked_fill(dropped, 0), 1))[:, 0]


@torch.no_grad()
def decode(
    input_ids: Tensor,
    model: Any,
    max_length: int,
    top_k: int = 1,
    top_p: float = 0.0,
    min_p: float = 0.0,
    temperature: float = 1.0,
    repetition_penalty: float = 1.0,
    eos_token_id: int | None = None,
    teacher_outputs: Tensor | None = None,
    vocab_size: int | None = None,
    cg: bool = False,
    enable_timing: bool = False,
    output_scores: bool = False,
    streamer: Any = None,
) -> Generated:
    """Continues (batch, length) prompts to max_length tokens in all, or until every row gives eos_token_id at once.

    teacher_outputs, prompts included, gives the tokens for as far as it reaches. vocab_size cuts padding off the
    logits. With cg, steps on a GPU replay a CUDA graph, which is kept for the model's next call.
    """
    FRAMEWORK.check(input_ids, "input_ids")
    if input_ids.ndim != 2 or input_ids.shape[1] == 0:
        raise ValueError(f"input_ids: got shape {tuple(input_ids.shape)}, expected (batch, length of at least 1)")
    batch, prompt_length = input_ids.shape
    expect_size("max_length", max_length, least=prompt_length)
    if not 0 < repetition_penalty < math.inf:
        raise ValueError(f"repetition_penalty: got {repetition_penalty}, expected a positive number")
    start = time.perf_counter()
    cache = InferenceParams(max_length, batch)
    steps = graph_steps(model, cache, input_ids.device) if cg and input_ids.is_cuda else Steps(cache)
    pieces, scores = [input_ids], []
    if streamer is not None:
        streamer.put(input_ids.cpu())
    for position in range(prompt_length, max_length):
        logits = steps.advance(model, pieces[-1])[:, :vocab_size]
        if output_scores:
            scores.append(logits.clone())
        if teacher_outputs is not None and position < teacher_outputs.shape[1]:
            token = teacher_outputs[:, position]
        else:
            if repetition_penalty != 1:
                logits = _penalised(logits, torch.cat(pieces, dim=1).long(), repetition_penalty)
            token = sample(logits, top_k, top_p, min_p, temperature)
        pieces.append(token[:, None])
        if streamer is not None:
            streamer.put(pieces[-1].cpu())
        if eos_token_id is not None and bool((token == eos_token_id).all()):
            break
    if streamer is not None:
        streamer.end()
    if enable_timing:
        pieces[-1].cpu()  # waits for a GPU
        print(f"The prompt and {len(pieces) - 1} new tokens took {1e3 * (time.perf_counter() - start):.0f} ms")
    return Generated(torch.cat(pieces, dim=1), tuple(scores) if output_scores else None)


def _penalised(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    values = logits.gather(1, seen)
    return logits.scatter(1, seen, torch.where(values < 0, values * penalty, values / penalty))


class GenerationMixin:
    """For a module whose forward takes (input_ids, position_ids=, inference_params=, num_last_tokens=)."""

    def generate(
        self,
        input_ids: Tensor,
        max_length: int,
        top_k: int = 1,
        top_p: float = 0.0,
        min_p: float = 0.0,
        temperature: float = 1.0,
        return_dict_in_generate: bool = False,
        output_scores: bool = False,
        **kwargs: Any,
    ) -> Any:
        """decode's sequences, or with return_dict_in_generate all that it returns."""
        sampling = top_k, top_p, min_p, temperature
        generated = decode(input_ids, self, max_length, *sampling, output_scores=output_scores, **kwargs)
        return generated if return_dict_in_generate else generated.sequences
