"""BlockMask: a mask that is made once, and whose hidden squares cost nothing."""

from typing import NamedTuple

from heedful._frameworks.base import Array
from heedful._parts import Indices


class BlockMask(NamedTuple):
    """A mask of `len_q` by `len_k` in squares, with a list of those that each row of squares sees.

    Attributes:
        indices: `[batch or 1, heads or 1, rows of squares, width]`: the squares' columns, strictly ascending.
        counts: That shape less its last axis: the entries in use.
        block_size: A square's side, 64 or 128.
        pattern_indices: For each entry, its pattern, or -1 if it hides nothing.
        patterns: int32 `[count, block_size, block_size / 32]`, with a bit for each query and key.
    """

    indices: Indices
    counts: Indices
    len_q: int
    len_k: int
    block_size: int = 128
    pattern_indices: Indices | None = None
    patterns: Array | None = None
