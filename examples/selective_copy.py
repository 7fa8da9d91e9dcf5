"""Trains a small Mamba on the CPU to copy a few symbols out of noise, then generates its answers token by token.

    prompt   . . 5 . . . . 2 . . 7 . . . . . . 2 . . . . . . >
    answer   5 2 7 2

The symbols stand at random places, so the model has to choose by content what its state keeps.
"""

import argparse
import time

import torch
from torch import Tensor, nn

from seqfuse.nn import Mamba, MambaCache, RMSNorm

SYMBOLS = 8
NOISE, GO = SYMBOLS, SYMBOLS + 1  # the other two tokens
SPAN, COPIED = 32, 4


def make_batch(size: int) -> tuple[Tensor, Tensor]:
    """Returns (prompts, answers)."""
    answers = torch.randint(SYMBOLS, (size, COPIED))
    places = torch.rand(size, SPAN).topk(COPIED).indices.sort().values
    prompts = torch.full((size, SPAN + 1), NOISE).scatter(1, places, answers)
    prompts[:, -1] = GO
    return prompts, answers


class Model(nn.Module):
    def __init__(self, features: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(SYMBOLS + 2, features)
        self.norms = nn.ModuleList(RMSNorm(features) for _ in range(depth))
        self.mixers = nn.ModuleList(Mamba(features) for _ in range(depth))
        self.final_norm = RMSNorm(features)
        self.head = nn.Linear(features, SYMBOLS)

    def forward(self, tokens: Tensor, caches: list[MambaCache] | None = None) -> Tensor:
        x, residual = self.embedding(tokens), None
        for index, (norm, mixer) in enumerate(zip(self.norms, self.mixers, strict=True)):
            x, residual = norm(x, residual=residual, return_sum=True)
            x = mixer(x, caches[index] if caches else None)
        return self.head(self.final_norm(x, residual=residual))

    def answer_logits(self, prompts: Tensor, answers: Tensor) -> Tensor:
        """The logits of each symbol of the answers given those before it, from one pass over the whole sequence."""
        return self(torch.cat([prompts, answers[:, :-1]], dim=1))[:, -COPIED:]

    def generate(self, prompts: Tensor) -> tuple[Tensor, Tensor]:
        """Reads the prompts into caches and then feeds back one token at a time. Returns (answers, their logits)."""
        caches = [mixer.new_cache(len(prompts)) for mixer in self.mixers]
        logits = [self(prompts, caches)[:, -1:]]
        while len(logits) < COPIED:
            logits.append(self(logits[-1].argmax(-1), caches))
        joined = torch.cat(logits, dim=1)
        return joined.argmax(-1), joined


def train(model: Model, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, total_steps=steps)
    start = time.perf_counter()
    for step in range(1, steps + 1):
        prompts, answers = make_batch(32)
        loss = nn.functional.cross_entropy(model.answer_logits(prompts, answers).transpose(1, 2), answers)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step:4}   loss {loss.item():.3f}   {time.perf_counter() - start:5.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=800, help="training steps (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    model = Model()
    train(model, arguments.steps)

    with torch.no_grad():
        prompts, answers = make_batch(1000)
        generated, stepped = model.generate(prompts)
        whole = model.answer_logits(prompts, generated)
    right = generated == answers
    print("prompt   ", *("01234567.>"[token] for token in prompts[0]))
    print("generated", *generated[0].tolist())
    print(f"on 1000 new prompts: {right.float().mean():.1%} of symbols, {right.all(1).float().mean():.1%} of answers")
    print(f"largest difference of a step's logits from a whole pass: {(stepped - whole).abs().max():.1e}")
    torch.testing.assert_close(stepped, whole, rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    main()
