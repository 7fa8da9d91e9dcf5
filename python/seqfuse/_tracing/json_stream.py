"""The events of a Chrome trace, one at a time, from text that is never whole in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from seqfuse._tracing.events import ProfileError

MAX_DEPTH = 64
MAX_VALUE = 4 << 20  # characters in one event, or in anything else that comes before or between the events

_BLANKS = re.compile(r"\s*")
_GAP = re.compile(r"[\s,]*")
_LONGEST_TOKEN = 16  # an error this near the end of the text may be just a number or an escape that was cut


class CutShort(Exception):
    """The text ended before the list of events did."""


class EventStream:
    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._text = ""
        self._at = 0
        self._lines = 1  # the line on which _text starts
        self._decode = json.JSONDecoder(strict=False).raw_decode

    def __iter__(self) -> Iterator[Any]:
        if self._skip(_BLANKS) == "{":
            self._find_events()
        self._at += 1
        while self._skip(_GAP) != "]":
            yield self._value()

    def _find_events(self) -> None:
        self._at += 1
        for _ in range(MAX_VALUE // 100):
            if self._skip(_GAP) == "}":
                break
            key = self._value()
            if self._skip(_BLANKS) != ":":
                raise ProfileError(f"it is not valid JSON: expected ':' on line {self._line(self._at)}")
            self._at += 1
            opening = self._skip(_BLANKS)
            if str(key).lower() == "traceevents" and opening == "[":
                return
            self._value()
        raise ProfileError('it is JSON with no list of "traceEvents", expected a Chrome trace')

    def _skip(self, pattern: re.Pattern[str]) -> str:
        """Moves past `pattern`, and returns the next character."""
        while (end := pattern.match(self._text, self._at).end()) == len(self._text):  # type: ignore[union-attr]
            self._read_on()
        self._at = end
        return self._text[end]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except RecursionError:
                raise self._too_deep() from None
            except json.JSONDecodeError as error:
                if len(self._text) - error.pos > _LONGEST_TOKEN and not error.msg.startswith("Unterminated"):
                    cause = error.msg.removesuffix(" at")
                    raise ProfileError(f"it is not valid JSON: {cause} on line {self._line(error.pos)}") from None
                if _depth_in(self._text, self._at, len(self._text)) > MAX_DEPTH:
                    raise self._too_deep() from None
            except ValueError:
                raise ProfileError(f"it has a number of too many digits on line {self._line(self._at)}") from None
            else:
                if end - self._at > MAX_VALUE:
                    raise self._too_long()
                if _depth_in(self._text, self._at, end) > MAX_DEPTH:
                    raise self._too_deep()
                if isinstance(value, dict) or len(self._text) - end > _LONGEST_TOKEN or not self._read_on(must=False):
                    self._at = end
                    return value
                continue  # it may have been the start of a longer number
            self._read_on()

    def _read_on(self, must: bool = True) -> bool:
        """Drops what has been read and adds the next piece."""
        if len(self._text) - self._at > MAX_VALUE:
            raise self._too_long()
        piece = next(self._pieces, None)
        if piece is None:
            if must:
                raise CutShort
            return False
        self._lines = self._line(self._at)
        self._text, self._at = self._text[self._at :] + piece, 0
        return True

    def _line(self, position: int) -> int:
        return self._lines + self._text.count("\n", 0, position)

    def _too_deep(self) -> ProfileError:
        return ProfileError(
            f"it nests deeper than {MAX_DEPTH} levels on line {self._line(self._at)}, which is the limit"
        )

    def _too_long(self) -> ProfileError:
        where = f"on line {self._line(self._at)}"
        return ProfileError(f"one event or gap {where} is longer than {MAX_VALUE >> 20} MiB, which is the limit")


_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[][{}]', re.DOTALL)


def _depth_in(text: str, start: int, end: int) -> int:
    """How deep the brackets go, or something within MAX_DEPTH if they stay within it."""
    if text.count("[", start, end) + text.count("{", start, end) <= MAX_DEPTH:
        return 0
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text, start, end):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth > MAX_DEPTH:
            break
    return depth
