"""Runs the PyTorch forms on CPU tensors, under the rules of a device that is not the CPU."""

import contextlib
import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode

import seqfuse
from seqfuse._forms import dispatch, spans

FORM = "unfused_pytorch_form"


class Foreign(TorchFunctionMode):
    """Refuses float64, and a new tensor that does not say where it lives."""

    FACTORIES = (torch.arange, torch.tensor, torch.empty, torch.zeros, torch.ones, torch.full, torch.eye)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert func not in self.FACTORIES or "device" in kwargs, f"{func.__name__} without a device"
        result = func(*args, **kwargs)
        for each in result if isinstance(result, tuple) else (result,):
            if isinstance(each, torch.Tensor):
                assert each.dtype not in (torch.float64, torch.complex128), f"{func.__name__} gives {each.dtype}"
        return result


@contextlib.contextmanager
def through_forms(elements=None):
    """Yields the calls that are made. With few `elements`, small cases are cut into several spans and tiles."""

    def strictly(form):
        def run(call):
            with Foreign():
                form(call)

        return run

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", seqfuse.UnfusedWarning)
        patch.setattr(spans, "ELEMENTS", elements or spans.ELEMENTS)
        patch.setattr(dispatch, "FORMS", {op: strictly(form) for op, form in dispatch.FORMS.items()})
        with seqfuse.override_settings(forms="always"), seqfuse.record_calls() as calls:
            yield calls
