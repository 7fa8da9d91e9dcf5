"""The path of a call that goes around the library: check, choose, report, run."""

import contextlib
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from seqfuse._calls import FORM, report_detour
from seqfuse._forms import ascend, attention, causal_conv1d, checks, delta_rule, norm, rotary, selective_scan, ssd
from seqfuse._forms.spans import Form
from seqfuse.frameworks import Framework
from seqfuse.frameworks.torch import FRAMEWORK

FORMS: dict[str, Form] = {
    "attention_forward": attention.forward,
    "attention_backward": attention.backward,
    "cache_append": rotary.cache_append,
    "causal_conv1d_forward": causal_conv1d.forward,
    "causal_conv1d_backward": causal_conv1d.backward,
    "causal_conv1d_update": causal_conv1d.update,
    "delta_rule_forward": delta_rule.forward,
    "delta_rule_backward": delta_rule.backward,
    "delta_rule_step": delta_rule.step,
    "norm_forward": norm.forward,
    "norm_backward": norm.backward,
    "rotary": rotary.rotary,
    "selective_scan_forward": selective_scan.forward,
    "selective_scan_backward": selective_scan.backward,
    "selective_state_update": selective_scan.update,
    "ssd_forward": ssd.forward,
    "ssd_backward": ssd.backward,
}


def run(op: str, framework: Framework, fields: dict[str, Any], reason: str) -> Tensor | None:
    """Returns what the binding would: the checkpoints, if they are asked for."""
    first: Tensor = next(iter(fields.values()))
    work = checks.check(op, first.device, fields)
    call = SimpleNamespace(**fields)
    with torch.no_grad(), _without_autocast(first.device.type):
        kernel, form = FORM, FORMS[op]
        if ascend.serves(op, first):
            try:
                kernel, form = ascend.route(op, call)
            except ascend.OutOfLimits as limit:
                reason = str(limit)
        if finish := report_detour(op, str(first.device), kernel, reason, work, fields):
            form(call)
            finish()
    if fields.get("checkpoints") is not True:
        return None
    # The backward forms find their states again and keep nothing, but a compiler was promised the library's size.
    return first.new_empty(0, dtype=torch.float32) if framework is FRAMEWORK else checks.checkpoints(framework, fields)


def _without_autocast(device: str) -> contextlib.AbstractContextManager[Any]:
    is_on = torch.amp.autocast_mode.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext()
