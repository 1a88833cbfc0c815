"""The arguments that choose each query's keys."""

from typing import NamedTuple

from heedful._frameworks.base import Array
from heedful._parts import Indices


class KeyLists(NamedTuple):
    """Each query's own keys, as in top-k attention.

    Attributes:
        indices: q's token axes, then `[width]` or `[kv_heads, width]`. -1 is skipped, and a repeat counts twice.
        counts: How many entries each query token uses; by default all.
        block_size: Entry `e` names so many keys, from `e * block_size` on.
        slots: Entries count through the cache's first two axes, and not through the sequence's keys.
    """

    indices: Indices
    counts: Indices | None = None
    block_size: int = 1
    slots: bool = False


class ExtraCache(NamedTuple):
    """More keys for `mla_decode`'s softmax, from a cache with the first one's type, widths, format and scale.

    Attributes:
        indices, counts: As in `KeyLists`, for single slots of this cache.
    """

    kv_latent: Array
    k_rope: Array | None
    indices: Indices
    counts: Indices | None = None
