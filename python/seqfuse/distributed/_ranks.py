"""A process's place in its group, and transfers between neighbours."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch import distributed as dist
from torch._compile import _disable_dynamo

Group: TypeAlias = "dist.ProcessGroup | None"
Function = TypeVar("Function", bound=Callable[..., object])


def outside_graphs(function: Function) -> Function:
    """torch.compiler.disable, in the form that does not import the compiler until it is needed."""
    return cast(Function, _disable_dynamo(function))


class Ranks(NamedTuple):
    group: Group
    rank: int
    size: int
    backwards: bool = False  # positions count from the group's last rank

    @staticmethod
    def of(group: Group) -> "Ranks":
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("group: got no process group, expected torch.distributed.init_process_group() first")
        rank = dist.get_rank(group)
        if rank < 0:
            raise ValueError(f"group: got one without this process, expected one that holds rank {dist.get_rank()}")
        return Ranks(group, rank, dist.get_world_size(group))

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def reversed(self) -> "Ranks":
        return Ranks(self.group, self.size - 1 - self.rank, self.size, not self.backwards)

    def global_rank(self, position: int) -> int:
        rank = self.size - 1 - position if self.backwards else position
        return rank if self.group is None else dist.get_global_rank(self.group, rank)


class Transfer:
    """Starts to send tensors to one rank and to receive their likes from another. Either may be None.

    On a GPU it runs on NCCL's stream, and wait() holds up the current stream and not the host. Two transfers that are
    under way together need different channels.
    """

    _CHANNEL_TAGS = 8

    def __init__(
        self, ranks: Ranks, tensors: Sequence[Tensor], target: int | None, source: int | None, channel: int = 0
    ) -> None:
        self.sent = [] if target is None else [each.contiguous() for each in tensors]
        self.received = [] if source is None else [each.new_empty(each.shape) for each in tensors]
        operations = [
            dist.P2POp(operation, _real(tensor), ranks.global_rank(peer), ranks.group, tag)
            for operation, peer, buffers in ((dist.isend, target, self.sent), (dist.irecv, source, self.received))
            if peer is not None
            for tag, tensor in enumerate(buffers, channel * self._CHANNEL_TAGS)
        ]
        self.requests = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> list[Tensor]:
        """What was received: nothing if there was no source."""
        for request in self.requests:
            request.wait()
        return self.received


def pass_on(ranks: Ranks, tensors: Sequence[Tensor], distance: int = 1, first: int = 0) -> list[Tensor]:
    """Among the ranks from `first` on, each gets the tensors of the one `distance` before it, if there is one."""
    target, source = ranks.rank + distance, ranks.rank - distance
    sends = ranks.rank >= first and target < ranks.size
    return Transfer(ranks, tensors, target if sends else None, source if source >= first else None).wait()


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
