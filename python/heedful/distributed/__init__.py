"""Attention over a context that is divided among the ranks of a `torch.distributed` process group.

Every rank of the group makes each call. `group=None` is the default group.
"""

from heedful.distributed._decode import sharded_attention, sharded_mla_decode
from heedful.distributed._ring import ring_attention
from heedful.distributed._shards import gather, shard

__all__ = ["gather", "ring_attention", "shard", "sharded_attention", "sharded_mla_decode"]
