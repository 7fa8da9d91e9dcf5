"""One transformers model, run on seqfuse or on transformers' own code."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from transformers.integrations import hub_kernels

import seqfuse.integrations.transformers


def import_on_seqfuse(family: str) -> ModuleType:
    """A model's file, with the peers' names enabled. It binds its kernels as it loads, so it may be loaded again."""
    seqfuse.compat.enable("mamba_ssm", "causal_conv1d", "fla")
    name = f"transformers.models.{family}.modeling_{family}"
    return importlib.reload(sys.modules[name]) if name in sys.modules else importlib.import_module(name)


@contextlib.contextmanager
def without_seqfuse(model: Any, attention: str = "sdpa") -> Iterator[None]:
    """Gives a model of import_on_seqfuse the PyTorch functions that transformers falls back on, and this attention."""
    names = vars(sys.modules[type(model).__module__])
    kernels = {
        name: value
        for name, value in names.items()
        if inspect.isfunction(value) and value.__code__.co_filename == hub_kernels.__file__
    }
    ours = model.config._attn_implementation
    names.update({name: inspect.unwrap(kernel) for name, kernel in kernels.items()})
    model.config._attn_implementation = attention
    try:
        yield
    finally:
        names.update(kernels)
        model.config._attn_implementation = ours
