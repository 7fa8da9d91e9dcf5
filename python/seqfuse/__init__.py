"""Fused kernels for the layers that mix a sequence. Importing this package imports neither torch nor NumPy."""

from seqfuse import _native, compat
from seqfuse._calls import Call, Explanation, LayoutWarning, UnfusedWarning, explain, record_calls
from seqfuse._settings import cpu_isas, get_setting, override_settings, set_setting
from seqfuse._tracing.report import Trace, trace
from seqfuse.ops.attention import attention
from seqfuse.ops.cache import attention_with_cache, cache_append
from seqfuse.ops.causal_conv1d import causal_conv1d, causal_conv1d_update
from seqfuse.ops.gated_delta_rule import gated_delta_rule, gated_delta_rule_step
from seqfuse.ops.norm import layer_norm, rms_norm
from seqfuse.ops.rotary import rotary
from seqfuse.ops.sdpa import route_sdpa, scaled_dot_product_attention
from seqfuse.ops.selective_scan import selective_scan
from seqfuse.ops.selective_state_update import selective_state_update
from seqfuse.ops.ssd import ssd

__version__: str = _native.version

__all__ = [
    "Call",
    "Explanation",
    "LayoutWarning",
    "Trace",
    "UnfusedWarning",
    "attention",
    "attention_with_cache",
    "cache_append",
    "causal_conv1d",
    "causal_conv1d_update",
    "compat",
    "cpu_isas",
    "explain",
    "gated_delta_rule",
    "gated_delta_rule_step",
    "get_setting",
    "layer_norm",
    "override_settings",
    "record_calls",
    "rms_norm",
    "rotary",
    "route_sdpa",
    "scaled_dot_product_attention",
    "selective_scan",
    "selective_state_update",
    "set_setting",
    "ssd",
    "trace",
]
