"""Copies the installed package to FOLDER without the machine code of every GPU image that also has PTX.

With FOLDER on PYTHONPATH the driver must compile those kernels, as it does on a card newer than the build. Setting
CUDA_FORCE_PTX_JIT would ask the same of torch, which has no PTX for most cards. The images are compiled here, side by
side, to fill the driver's cache.
"""

import argparse
import ctypes
import importlib.util
import multiprocessing
import re
import shutil
import struct
import time
from collections.abc import Iterator
from pathlib import Path

FATBIN = struct.Struct("<8sQ")  # a signature, and the bytes of its entries
SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, FATBIN.size)
ENTRY = struct.Struct("<H2xIQ")  # its kind, and the bytes of its header and of its payload
PTX = 1


def ptx_only_images(library: bytes) -> Iterator[tuple[int, bytes]]:
    """Where each fatbin with PTX starts, and a fatbin of that PTX alone."""
    for found in re.finditer(re.escape(SIGNATURE), library):
        entry = found.start() + FATBIN.size
        end = entry + FATBIN.unpack_from(library, found.start())[1]
        while entry < end:
            kind, header, payload = ENTRY.unpack_from(library, entry)
            size = header + payload
            if kind == PTX:
                yield found.start(), FATBIN.pack(SIGNATURE, size) + library[entry : entry + size]
            entry += size


def compile_image(image: bytes) -> tuple[int, float]:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if result := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with error {result}")

    context, library, module = (ctypes.c_void_p() for _ in range(3))
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    start = time.perf_counter()
    call("cuLibraryLoadData", ctypes.byref(library), image, None, None, 0, None, None, 0)
    call("cuLibraryGetModule", ctypes.byref(module), library)
    return len(image), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--jobs", type=int, default=8, help="processes that compile; 0 leaves it to the first call")
    options = parser.parse_args()
    spec = importlib.util.find_spec("seqfuse")
    if spec is None or spec.origin is None:
        parser.error("seqfuse is not installed")

    path = shutil.copytree(Path(spec.origin).parent, options.folder / "seqfuse") / "libseqfuse.so"
    images = dict(ptx_only_images(path.read_bytes()))
    if not images:
        parser.error("this build of seqfuse has no PTX")
    with path.open("r+b") as library:
        for start, image in images.items():
            library.seek(start)
            library.write(image)
    print(f"{len(images)} images are now PTX alone")

    if options.jobs:
        with multiprocessing.Pool(options.jobs) as pool:
            for size, seconds in pool.imap_unordered(compile_image, sorted(images.values(), key=len, reverse=True)):
                print(f"{size / 1000:6.0f} kB compiled in {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
