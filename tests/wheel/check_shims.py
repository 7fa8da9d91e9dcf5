"""Runs attention forward and backward by flash-attn's name, after `seqfuse shims install`. It needs torch."""

import sys

import flash_attn
import torch

import seqfuse

assert seqfuse.__file__.startswith(sys.prefix), f"seqfuse comes from {seqfuse.__file__}, outside {sys.prefix}"
torch.manual_seed(0)
inputs = [torch.randn(1, 70, 2, 32, requires_grad=True) for _ in range(3)]
out = flash_attn.flash_attn_func(*inputs, causal=True)
wide = (x.double().transpose(1, 2) for x in inputs)
expected = torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=True).transpose(1, 2).float()
torch.testing.assert_close(out, expected)
torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (out, expected)), atol=1e-4, rtol=0)
print(f"flash_attn_func is right, with torch {torch.__version__} in {sys.prefix}")
