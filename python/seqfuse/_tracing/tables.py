"""Reads the Ascend profiler's tables of kernels: kernel_details.csv and op_summary_*.csv."""

import csv
import itertools
import math
import re
from collections.abc import Iterator

from seqfuse._tracing.events import MAX_EVENTS, Inputs, Profile, ProfileError, dtype_name, parse_shapes

_MAX_LINE = 1 << 17  # the csv module's own limit on a field
_MAX_PREAMBLE = 100  # lines before the header, such as a spreadsheet's "sep=;"
_MAX_BLANKS = 1_000_000  # blank rows in a row
_DELIMITERS = ",;\t"
_MICROSECONDS = {"": 1, "us": 1, "μs": 1, "µs": 1, "ns": 1e-3, "ms": 1e3, "s": 1e6}

# A column's names, in lower case and without spaces or unit.
_COLUMNS = {
    "name": ("name", "opname", "kernelname"),
    "type": ("type", "optype"),
    "start": ("starttime", "taskstarttime"),
    "duration": ("duration", "taskduration"),
    "device": ("deviceid",),
    "stream": ("streamid",),
    "shapes": ("inputshapes",),
    "dtypes": ("inputdatatypes",),
}


def read_kernel_table(pieces: Iterator[str]) -> Profile:
    lines = _lines(pieces)
    skipped, delimiter, header = _find_header(lines)
    table = _Table(header)
    rows = csv.reader(lines, delimiter=delimiter)
    blanks, failure = 0, None
    try:
        for row in rows:
            if not "".join(row).strip():
                if (blanks := blanks + 1) > _MAX_BLANKS:
                    raise ProfileError(f"it has more than {_MAX_BLANKS:,} blank rows in a row, which is the limit")
                continue
            if failure is not None:
                raise failure
            blanks = 0
            try:
                table.add(row)
            except _BadRow as error:
                failure = ProfileError(f"line {skipped + rows.line_num}: {error}")
                if len(row) >= len(header):  # only a last row that is short can be blamed on a cut
                    raise failure from None
    except csv.Error as error:
        raise ProfileError(f"line {skipped + rows.line_num}: it is not valid CSV: {error}") from None
    return table.finish(cut_short=failure is not None)


class _BadRow(Exception):
    pass


class _Table:
    def __init__(self, header: list[str]) -> None:
        self.header = header
        self.columns = _columns_of(header)
        self.profile = Profile("ascend_csv", ascend=True)
        self.scale: dict[str, float] = {key: self._unit(key) for key in self.columns if key in ("start", "duration")}
        self.streams: list[tuple[str, str]] = []
        self._known: dict[tuple[str, str], tuple[str, str]] = {}

    def add(self, row: list[str]) -> None:
        if row == self.header:  # two files, joined
            return
        if len(row) <= max(self.columns.values()) or "".join(row[len(self.header) :]).strip():
            raise _BadRow(f"got {len(row)} fields, expected the header's {len(self.header)}; are the shapes in quotes?")
        if len(self.streams) >= MAX_EVENTS:
            raise ProfileError(f"it has more than {MAX_EVENTS:,} rows, which is the limit: profile fewer steps")
        cells = {key: row[index].strip().strip('"') for key, index in self.columns.items()}
        kind = cells.get("type", "")
        kind = cells.get("name", "") if kind.lower() in ("", "n/a") else kind
        inputs = Inputs(parse_shapes(cells.get("shapes", "")), dtype_name(cells.get("dtypes", "").partition(";")[0]))
        start = self._time(cells, "start") if "start" in cells else len(self.streams)
        self.profile.kernels.add(self.profile.label(kind, inputs, True), start, self._time(cells, "duration"))
        stream = cells.get("device", "")[:40], cells.get("stream", "")[:40]
        self.streams.append(self._known.setdefault(stream, stream))

    def finish(self, cut_short: bool) -> Profile:
        profile = self.profile
        if not self.streams:
            raise ProfileError("it has a header and no complete row")
        for index, stream in enumerate(self.streams):
            profile.launch(index, profile.lane(stream), profile.kernels.starts[index])
        if cut_short:
            profile.note(f"The file is cut short. Only its first {len(self.streams):,} rows were read.")
        return profile

    def _unit(self, key: str) -> float:
        title = self.header[self.columns[key]]
        unit = _split_title(title)[1]
        if unit not in _MICROSECONDS:
            raise ProfileError(f"its column {title[:80]!r} has an unknown unit, expected ns, us, ms or s")
        return _MICROSECONDS[unit]

    def _time(self, cells: dict[str, str], key: str) -> float:
        text = cells[key].replace("\xa0", "").replace(" ", "")
        if key == "duration" and text.lower() in ("", "n/a"):
            return 0
        # A spreadsheet writes 1,234.5 or 1.234,5 or 1234,5. Whichever sign comes last is the decimal one.
        point = max(".,", key=text.rfind)
        try:
            value = float(text.replace("," if point == "." else ".", "").replace(",", "."))
        except ValueError:
            value = math.nan
        if not 0 <= value < 1e22:
            raise _BadRow(f"{self.header[self.columns[key]].strip()}: got {cells[key][:40]!r}, expected a time")
        return value * self.scale[key]


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Returns the lines consumed, the delimiter and the titles."""
    first = None
    for count, line in enumerate(itertools.islice(lines, _MAX_PREAMBLE), 1):
        for delimiter in _DELIMITERS:
            header = next(csv.reader([line.replace("\0", "")], delimiter=delimiter), [])
            columns = _columns_of(header)
            if "duration" in columns and ("name" in columns or "type" in columns):
                return count, delimiter, header
        first = first or line.strip(_DELIMITERS + " \r\n")
    raise ProfileError(
        f"it is neither JSON nor a table of kernels: got the header {(first or '')[:120]!r}, expected columns Name and "
        "Duration(us) as in kernel_details.csv, or Op Name and Task Duration(us) as in op_summary"
    )


def _split_title(title: str) -> tuple[str, str]:
    name, _, unit = title.lower().partition("(")
    return re.sub(r"[^a-z]", "", name), unit.strip(' )"\t\r\n')


def _columns_of(header: list[str]) -> dict[str, int]:
    names = [_split_title(title)[0] for title in header]
    return {key: names.index(name) for key, known in _COLUMNS.items() for name in reversed(known) if name in names}


def _lines(pieces: Iterator[str]) -> Iterator[str]:
    """Ended by CR, LF or both."""
    rest = ""
    for piece in pieces:
        *lines, rest = re.split(r"\r\n|\n|\r(?!\Z)", rest + piece)
        if max(map(len, (*lines, rest))) >= _MAX_LINE:
            raise ProfileError(f"it has a line of more than {_MAX_LINE >> 10} KiB, which is the limit")
        for line in lines:
            yield line + "\n"
    if rest:
        yield rest
