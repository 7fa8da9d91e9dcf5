"""Feeding a model a prompt and then one token at a time, eagerly or by replaying a CUDA graph."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor


class Steps:
    """Holds no reference to its model, so that it can be kept for as long as the model lives and no longer."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache  # an InferenceParams

    def advance(self, model: Any, tokens: Tensor) -> Tensor:
        """The logits, (batch, vocabulary), that follow tokens (batch, length)."""
        logits = self._logits(model, tokens)
        self.cache.seqlen_offset += tokens.shape[1]
        return logits

    @torch.inference_mode()
    def _logits(self, model: Any, tokens: Tensor) -> Tensor:
        offset = self.cache.seqlen_offset
        return self._call(model, tokens, torch.full_like(tokens, offset) if offset else None)

    def _call(self, model: Any, tokens: Tensor, positions: Tensor | None) -> Tensor:
        logits: Tensor = model(tokens, position_ids=positions, inference_params=self.cache, num_last_tokens=1).logits
        return logits[:, -1]


class _GraphSteps(Steps):
    """The prompt runs eagerly, and so does the first step, after which the step is captured."""

    def __init__(self, cache: Any, device: torch.device, signature: object) -> None:
        super().__init__(cache)
        batch = cache.max_batch_size
        self.signature = signature
        self.tokens = torch.zeros(batch, 1, dtype=torch.int64, device=device)
        self.positions = self.cache.lengths_per_sample = torch.zeros(batch, dtype=torch.int32, device=device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def _logits(self, model: Any, tokens: Tensor) -> Tensor:
        if self.cache.seqlen_offset == 0:
            return self._call(model, tokens, None)
        self.tokens.copy_(tokens)
        self.positions.fill_(self.cache.seqlen_offset)
        if self.graph is not None:
            self.graph.replay()
            return self.logits.clone()
        logits = self._call(model, self.tokens, self.positions[:, None])
        graph = torch.cuda.CUDAGraph()
        # A capture runs nothing, so the states do not move on twice. Autocast's cached weights would not outlive it.
        uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        with torch.cuda.device(tokens.device), uncached, torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            self.logits: Tensor = self._call(model, self.tokens, self.positions[:, None])
        self.graph = graph
        return logits


_graphs: weakref.WeakKeyDictionary[Any, _GraphSteps] = weakref.WeakKeyDictionary()


def graph_steps(model: Any, cache: Any, device: torch.device) -> Steps:
    """The model's last graph if it still fits: a graph holds the addresses of the weights and of the cache."""
    batch, max_length = cache.max_batch_size, cache.max_seqlen
    weights = [(each.data_ptr(), each.dtype) for each in itertools.chain(model.parameters(), model.buffers())]
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    signature = batch, weights, model.training, autocast, torch.is_inference_mode_enabled()
    steps = _graphs.get(model)
    if steps is None or steps.signature != signature or steps.cache.max_seqlen < max_length:
        steps = _graphs[model] = _GraphSteps(cache, device, signature)
    steps.cache.reset(steps.cache.max_seqlen, batch)
    return steps
