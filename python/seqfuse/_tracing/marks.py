"""seqfuse's own events in a profile. An event has room only for a name, so their fields are spelled out in it."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, quote

from seqfuse._tracing.events import Shape, parse_shapes
from seqfuse._tracing.roles import MARK_PREFIX, PLACE_PREFIX

_SHOWN_ARRAYS = 3


def call_mark(call: Any, arguments: Mapping[str, Any]) -> str:
    """The name of the event around a call. `call` is a seqfuse.Call, and `arguments` the C struct's fields."""
    arrays = [(name, value) for name, value in arguments.items() if hasattr(value, "shape")][:_SHOWN_ARRAYS]
    tokens = arguments.get("u", arrays[0][1])  # a step's first array is its float32 state
    return MARK_PREFIX + _spell(
        op=call.op,
        kernel=call.kernel,
        dtype=str(tokens.dtype).removeprefix("torch."),
        shapes=" ".join(f"{name}:{','.join(map(str, array.shape))}" for name, array in arrays),
        heads_first=arguments.get("layout") or "",
        copied=" ".join(call.copied),
        flops=f"{call.flops:.0f}",
        bytes=f"{call.bytes:.0f}",
        reason=call.reason,
    )


def place_mark(location: str, fused_sdpa_off: bool) -> str:
    """The name of an event just before a call."""
    return PLACE_PREFIX + _spell(at=location, fused_sdpa_off="1" * fused_sdpa_off)


def fields_of(name: str) -> dict[str, str]:
    return dict(parse_qsl(name.partition(" ")[2], separator=";"))


def shapes_of(fields: Mapping[str, str]) -> dict[str, Shape]:
    named = (word.partition(":") for word in fields.get("shapes", "").split())
    return {name: shape for name, _, sizes in named for shape in parse_shapes(sizes)}


def _spell(**fields: object) -> str:
    """Quoted, since torch writes names into its JSON unescaped."""
    quoted = ((key, quote(str(value), safe=" ,:/()<>", errors="replace")) for key, value in fields.items())
    return ";".join(f"{key}={value}" for key, value in quoted if value)
