"""What operators need of an array library. Each library's module is imported when its first array arrives."""

import importlib
import sys

from seqfuse.frameworks.base import Array, Arrays, Framework, Operator, wrong_type

__all__ = ["Array", "Arrays", "Framework", "Operator", "framework_of"]

# A library, which is also the name of its module in this folder, and its array class.
_LIBRARIES = {"torch": "Tensor", "numpy": "ndarray", "cupy": "ndarray", "jax": "Array"}

_by_type: dict[type, Framework] = {}


def framework_of(array: Array, name: str) -> Framework:
    """The framework of an operator's first array, `name`. The binding holds the other arrays to the same one."""
    loaded = sys.modules.get("torch")
    if loaded is not None and loaded.compiler.is_dynamo_compiling():
        # torch.compile carries out an import, where it would guard on the table below and replay its update.
        from seqfuse.frameworks.torch import FRAMEWORK

        FRAMEWORK.check(array, name)
        return FRAMEWORK
    try:
        framework = _by_type[type(array)]
    except KeyError:
        framework = _by_type[type(array)] = _find(array, name)
    framework.check(array, name)
    return framework


def _find(array: Array, name: str) -> Framework:
    for library, array_class in _LIBRARIES.items():
        if isinstance(array, getattr(sys.modules.get(library), array_class, ())):
            framework: Framework = importlib.import_module(f"{__name__}.{library}").FRAMEWORK
            return framework
    if not hasattr(array, "__dlpack__"):
        raise wrong_type(array, name, "a torch, NumPy, CuPy, JAX or other DLPack array")
    from seqfuse.frameworks.dlpack import framework_for

    return framework_for(array)
