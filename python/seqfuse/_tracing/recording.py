"""Records a block of code with torch's profiler."""

import contextlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.autograd import profiler

import seqfuse
from seqfuse._tracing import marks
from seqfuse._tracing.events import Profile
from seqfuse._tracing.files import read_profile

# A call of one of these C functions leaves its caller's line in the profile. The profiler's own stacks would do, but
# they record every call, and importing a model library makes millions.
_TELLING_CALLS = frozenset(
    {
        *("softmax", "scaled_dot_product_attention", "_native_multi_head_attention", "_transformer_encoder_layer_fwd"),
        *("exp", "cumsum", "stack", "linalg_solve_triangular", "apply"),
        *(name for name in vars(seqfuse._native) if name.startswith(("attention", "selective", "ssd", "delta"))),
    }
)
_LIBRARIES = {"torch", "seqfuse", "contextlib", "functools", "threading", *seqfuse.compat.names()}


class ProfilerBusy(RuntimeError):
    pass


class Recording:
    """After its block, read() gives the profile. With `places`, calls are tied to their lines of Python."""

    def __init__(self, *, places: bool = False, memory: bool = False, gpu: bool = True) -> None:
        self._places = places
        self._gpu = gpu and torch.cuda.is_available()
        self._profiler = profiler.profile(
            use_device="cuda" if self._gpu else None,
            use_kineto=True,
            record_shapes=True,
            profile_memory=memory,
            experimental_config=_every_thread() if places else None,
        )
        self._stack = contextlib.ExitStack()
        self._interrupted = False

    def __enter__(self) -> "Recording":
        if profiler._is_profiler_enabled:
            raise ProfilerBusy("torch's profiler is already running, and there can be only one")
        with contextlib.ExitStack() as stack:
            with _quiet_profiler():
                self._profiler.__enter__()
            stack.callback(self._stop)
            stack.enter_context(seqfuse.record_calls())  # while it lasts, seqfuse's calls show in the profile
            if self._places:
                stack.enter_context(_watching_calls())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def read(self, progress: Callable[[str], None] = lambda text: None) -> Profile:
        if self._interrupted:
            raise ProfilerBusy(
                "the program ran torch's profiler too, and there can be only one: "
                "have it export a Chrome trace, and read that with `seqfuse trace --from FILE`"
            )
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            progress("saving the profile")
            self._profiler.export_chrome_trace(str(path))
            return read_profile(path, progress)

    def _stop(self) -> None:
        self._interrupted = not profiler._is_profiler_enabled
        if not self._interrupted:
            self._profiler.__exit__(None, None, None)


def _every_thread() -> Any:
    """Before torch 2.9 the profiler follows only the thread that starts it, and autograd's."""
    try:
        return torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    except TypeError:
        return None


@contextlib.contextmanager
def _quiet_profiler() -> Iterator[None]:
    """It reads this variable when it first starts, and would otherwise call the lack of a GPU an error."""
    unset = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        yield
    finally:
        if unset:
            del os.environ["KINETO_LOG_LEVEL"]


@contextlib.contextmanager
def _watching_calls() -> Iterator[None]:
    """Unlike a torch function mode or a module hook, this does not change which path PyTorch takes."""
    if sys.getprofile() is not None:  # another tool is watching, and the sites go without locations
        yield
        return
    threading.setprofile(_on_event)
    sys.setprofile(_on_event)
    try:
        yield
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def _on_event(frame: FrameType, event: str, function: Any) -> None:
    if event == "c_call" and function.__name__ in _TELLING_CALLS:
        _mark_place(frame)


def _mark_place(frame: FrameType) -> None:
    if not profiler._is_profiler_enabled or torch.compiler.is_compiling():
        return
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    path = frame.f_code.co_filename.rpartition(f"site-packages{os.sep}")[2]
    flags = torch.backends.cuda
    fused_sdpa_off = not (flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled())
    with torch._C._profiler._RecordFunctionFast(
        marks.place_mark(f"{path}:{frame.f_lineno} in {frame.f_code.co_name}", fused_sdpa_off)
    ):
        pass
