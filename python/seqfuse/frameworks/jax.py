"""JAX, outside its transformations. Results are written into fresh buffers that nothing else has seen yet."""

from collections.abc import Sequence

import jax
import jax.numpy

from seqfuse.frameworks.base import Array
from seqfuse.frameworks.dlpack import ArrayApi


class Jax(ArrayApi):
    def check(self, array: Array, name: str) -> None:
        if isinstance(array, jax.core.Tracer):
            raise NotImplementedError(f"{name}: got a tracer, expected a concrete array outside jit, grad and vmap")
        super().check(array, name)

    def export(self, array: Array, name: str, written: bool) -> object:
        self.check(array, name)
        return super().export(array.block_until_ready(), name, written)

    def empty(self, like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
        return jax.numpy.zeros(shape, dtype or like.dtype, device=like.device)

    def will_write(self, array: Array, name: str) -> None:
        raise ValueError(f"{name}: got an immutable JAX array, expected one that can be updated in place")


FRAMEWORK = Jax(jax.Array, jax.numpy)
