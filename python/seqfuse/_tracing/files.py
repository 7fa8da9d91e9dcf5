"""Opens a saved profile, going by its contents and not by its name."""

import codecs
import contextlib
import itertools
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from seqfuse._tracing.chrome import read_chrome_trace
from seqfuse._tracing.events import Profile, ProfileError
from seqfuse._tracing.tables import read_kernel_table

MAX_BYTES = 2 << 30  # after any decompression
_BLOCK = 1 << 20

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet: unpack it, or save it as CSV",
    b"SQLite format 3": "an SQLite database: export the profile as text",
    b"\xfd7zXZ": "compressed with xz: unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it",
    b"BZh": "compressed with bzip2: unpack it",
}


def read_profile(path: Path, progress: Callable[[str], None] = lambda text: None) -> Profile:
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            size = status.st_size if stat.S_ISREG(status.st_mode) else 0
            if size > MAX_BYTES:
                raise _too_large()
            return _read_text(_decoded(_unzipped(_blocks(file, size, progress))))
    except OSError as error:
        raise ProfileError(f"it cannot be read: {error.strerror or error}") from None


def _read_text(pieces: Iterator[str]) -> Profile:
    head = next(pieces, "")
    opening = head.lstrip()[:1]
    if not opening:
        raise ProfileError("it is empty" if len(head) < _BLOCK // 4 else "it starts with nothing but blanks")
    if "\0" in head[:4096]:
        raise ProfileError("it is binary, expected a Chrome trace in JSON or an Ascend profiler's CSV")
    pieces = itertools.chain([head], pieces)
    return read_chrome_trace(pieces) if opening in "[{" else read_kernel_table(pieces)


def _blocks(file: BinaryIO, size: int, progress: Callable[[str], None]) -> Iterator[bytes]:
    done = 0
    while block := file.read(_BLOCK):
        done += len(block)
        progress(f"reading, {done / size:.0%}" if size else f"reading, {done >> 20} MiB")
        yield block


def _unzipped(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """A gzip file that was cut short gives what it has."""
    first = next(blocks, b"")
    blocks = itertools.chain([first], blocks)
    if not first.startswith(b"\x1f\x8b"):
        yield from blocks
        return
    unzip = zlib.decompressobj(wbits=31)
    for block in blocks:
        while block:
            if unzip.eof:  # several members, joined
                unzip = zlib.decompressobj(wbits=31)
            try:
                yield unzip.decompress(block, _BLOCK)
            except zlib.error as error:
                raise ProfileError(f"its gzip data is damaged ({error})") from None
            block = unzip.unused_data if unzip.eof else unzip.unconsumed_tail
    with contextlib.suppress(zlib.error):
        yield unzip.flush()


def _decoded(blocks: Iterable[bytes]) -> Iterator[str]:
    """UTF-8, or UTF-16 behind its mark. What else a spreadsheet may write agrees with UTF-8 on all that matters."""
    decoder, total = None, 0
    for block in filter(None, blocks):
        total += len(block)
        if total > MAX_BYTES:
            raise _too_large()
        if decoder is None:
            for signature, what in _OTHER_FORMATS.items():
                if block.startswith(signature):
                    raise ProfileError(f"it is {what}")
            wide = block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            decoder = codecs.getincrementaldecoder("utf-16" if wide else "utf-8-sig")(errors="replace")
        yield decoder.decode(block)


def _too_large() -> ProfileError:
    return ProfileError(f"it holds more than {MAX_BYTES >> 20:,} MiB of text, which is the limit: profile fewer steps")
