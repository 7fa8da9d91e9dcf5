"""The binding's own allocation of torch tensors gives what torch's functions give."""

import itertools

import pytest
import torch

from seqfuse.frameworks.torch import FRAMEWORK


def geometry(tensor):
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return type(tensor), tensor.shape, strides, tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_neg()


def views(device):
    for shape in [(2, 3, 4), (1, 4, 1), (4, 4, 1), (2, 0, 4)]:
        base = torch.zeros(shape, dtype=torch.float16, device=device)
        for order in itertools.permutations(range(3)):
            each = base.permute(order)
            yield from (each, each[:, :2], each[..., ::2], each.expand(2, -1, -1, -1), torch._neg_view(each))
    flat = torch.zeros(16, device=device)
    yield from (flat[0], flat.unfold(0, 4, 1), flat.view((2,) * 4 + (1,) * 3), torch.nn.Parameter(flat))


def test_empty_like(device):
    for like in views(device):
        assert geometry(FRAMEWORK.empty_like(like)) == geometry(torch.empty_like(like))


def test_empty_rows_like(device):
    for like in views(device):
        expected = torch.empty_like(like)
        expected = expected if expected.stride()[-1:] == (1,) else like.new_empty(like.shape)
        assert geometry(FRAMEWORK.empty_rows_like(like)) == geometry(expected)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 300), torch.Size([4, 2]), [3, 2], (1,) * 7], ids=str)
def test_empty(device, shape):
    like = torch.zeros(2, dtype=torch.bfloat16, device=device)
    assert geometry(FRAMEWORK.empty(like, shape)) == geometry(like.new_empty(shape))
    assert geometry(FRAMEWORK.empty(like, shape, "int32")) == geometry(like.new_empty(shape, dtype=torch.int32))


@pytest.mark.parametrize("shape", [(-1,), (2**70,), (2**40, 2**40, 2**40)], ids=str)
def test_an_impossible_shape_raises(device, shape):
    with pytest.raises((RuntimeError, TypeError, ValueError)):
        FRAMEWORK.empty(torch.zeros(1, device=device), shape)


def test_a_subclass_keeps_its_type():
    class Marked(torch.Tensor):
        pass

    like = torch.zeros(2).as_subclass(Marked)
    assert type(FRAMEWORK.empty_like(like)) is type(FRAMEWORK.empty(like, (3,))) is Marked
