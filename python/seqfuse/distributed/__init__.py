"""Context parallelism on torch.distributed: the operators on a sequence whose tokens are shared out among ranks.

Every rank of the group makes the same calls in the same order, and every rank runs the backward pass. The gradients are
those of the sum of the ranks' losses, so that of a weight is a part, to be summed over the group. Importing this
imports torch.
"""

from seqfuse.distributed._all_to_all import all_to_all_attention
from seqfuse.distributed._recurrent import causal_conv1d, gated_delta_rule, selective_scan, ssd
from seqfuse.distributed._ring import ring_attention
from seqfuse.distributed._shards import shard, unshard

__all__ = [
    "all_to_all_attention",
    "causal_conv1d",
    "gated_delta_rule",
    "ring_attention",
    "selective_scan",
    "shard",
    "ssd",
    "unshard",
]
