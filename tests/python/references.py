"""Computes a reference once for all instruction sets, whose runs of a test draw the same inputs one after another."""

import hashlib

import torch

_results = {}  # of the current group, by call
_group = None
_sharing = False


def group_of(item):
    """What a test has in common with its runs on the other back ends."""
    if "backend" not in getattr(getattr(item, "callspec", None), "params", ()):
        return item.nodeid
    words = [word for word in item.callspec.id.split("-") if word != item.callspec.params["backend"]]
    return item.nodeid.partition("[")[0], *words


def begin(item):
    global _group, _sharing
    if (group := group_of(item)) != _group:
        _results.clear()
    _group, _sharing = group, group != item.nodeid and not item.get_closest_marker("gpu")


def once(run, function, *arguments):
    """run(function, *arguments), where the arguments and the result are dicts. Only seqfuse's references are sure to
    depend on nothing else, so any other function runs each time."""
    if not _sharing or not getattr(function, "__module__", "").startswith("seqfuse.reference."):
        return run(function, *arguments)
    key = function, torch.is_autocast_enabled("cpu"), *map(_fingerprint, arguments)
    if key not in _results:
        _results[key] = run(function, *arguments)
    return {name: value.clone() for name, value in _results[key].items()}


def _fingerprint(value):
    if isinstance(value, dict):
        return tuple((name, _fingerprint(each)) for name, each in value.items())
    if not isinstance(value, torch.Tensor):
        return repr(value)
    dense = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).view(-1)
    return value.dtype, value.shape, value.stride(), hashlib.sha256(dense.view(torch.uint8).numpy()).digest()
