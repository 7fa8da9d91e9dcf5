"""Tensors with their values in unusual places: other axis orders, gaps full of NaN, odd addresses and huge strides."""

import itertools

import torch


def channel_last(tensor):
    return tensor.transpose(-1, -2).contiguous().transpose(-1, -2)


def axes_reversed(tensor):
    order = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def every_other(tensor):
    """Between its values lie NaNs, or their complements if it has no NaN."""
    decoy = tensor * torch.nan if tensor.is_floating_point() or tensor.is_complex() else ~tensor
    return torch.stack([tensor, decoy], dim=-1)[..., 0]


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def expanded(axis):
    """Unlike the others, this changes values: all slices along the axis become the first."""
    return lambda tensor: tensor.narrow(axis, 0, 1).expand(tensor.shape)


VIEWS = {
    "every_other": every_other,
    "axes_reversed": axes_reversed,
    "same_first": expanded(0),
    "same_last": expanded(-1),
}


def surrounded_by_nan(tensor, margin=8):
    """The same values, as a slice of a tensor that is longer on every axis and NaN elsewhere. Rows of the last axis
    stay aligned to 16 bytes if they were."""
    *outer, last = tensor.shape
    padded = tensor.new_full([*(size + 2 for size in outer), last + 2 * margin], torch.nan)
    inner = padded[(*(slice(1, size + 1) for size in outer), slice(margin, margin + last))]
    return inner.copy_(tensor)


def spreader(like, axis, stride, slice_elements, tensors):
    """A function that moves each of so many tensors into one buffer, side by side, with `stride` elements between the
    slices along `axis`. The gaps are never touched, so on the CPU they cost address space and no memory."""
    storage = like.new_empty((like.shape[axis] - 1) * stride + slice_elements * tensors)
    offsets = itertools.count(0, slice_elements)

    def spread(tensor):
        slices = tensor.movedim(axis, 0).contiguous()
        assert slices[0].numel() <= slice_elements
        view = storage.as_strided(slices.shape, (stride, *slices[0].stride()), next(offsets))
        return view.copy_(slices).movedim(0, axis)

    return spread


def with_huge_stride(tensor, axis, stride):
    return spreader(tensor, axis, stride, tensor.select(axis, 0).numel(), 1)(tensor)
