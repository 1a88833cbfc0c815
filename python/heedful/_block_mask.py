"""BlockMask: a mask that is made once, and whose hidden squares cost nothing."""

import sys
from typing import Any, NamedTuple

from heedful import _squares
from heedful._frameworks.base import Array
from heedful._frameworks.numbers import integer
from heedful._parts import Indices

_FLEX_MODULE = "torch.nn.attention.flex_attention"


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

    @classmethod
    def from_dense(cls, mask: Array, block_size: int = 128) -> "BlockMask":
        """From PyTorch's or NumPy's booleans, `[batch, heads, len_q, len_k]`, where true is visible.

        A batch or head axis that is absent, or has size 1 or stride 0, stays broadcast. This waits for the device.
        """
        return cls(*_squares.list_dense(mask, _checked_block_size(block_size)))

    @classmethod
    def from_flex(cls, flex_block_mask: Any, *, batch: int | None = None, heads: int | None = None) -> "BlockMask":
        """From FlexAttention's `BlockMask`, whose blocks must be multiples of 64. This waits for its device.

        Its `mask_mod` is evaluated now, and only in partial blocks.

        Args:
            batch, heads: Those of the queries. Each is needed if `mask_mod` reads that index, and the lists have only
                one entry along its axis.
        """
        if not isinstance(flex_block_mask, getattr(sys.modules.get(_FLEX_MODULE), "BlockMask", ())):
            raise TypeError(
                f"flex_block_mask: got {type(flex_block_mask).__name__}; expected a {_FLEX_MODULE}.BlockMask"
            )
        from heedful._flex_masks import list_flex

        return cls(*list_flex(flex_block_mask, batch, heads))

    @classmethod
    def from_indices(
        cls, indices: Array, len_q: int, len_k: int, counts: Array | None = None, block_size: int = 128
    ) -> "BlockMask":
        """From lists of wholly visible squares. It never waits, so CUDA graphs and torch.compile can capture it.

        Args:
            indices: PyTorch's or NumPy's integers, `[batch, heads, rows of squares, width]`: the squares' columns,
                in any order. -1 is skipped, and a repeat counts once. The first two axes broadcast.
            counts: That shape less its last axis: the entries in use. By default all are.

        An index or a count that is out of range is bad index data in the call that takes the mask.
        """
        len_q, len_k, block_size = _length(len_q, "len_q"), _length(len_k, "len_k"), _checked_block_size(block_size)
        indices, counts = _squares.sort_lists(indices, counts, -(-len_q // block_size))
        return cls(indices, counts, len_q, len_k, block_size)


def _checked_block_size(value: int) -> int:
    block_size = integer(value, "block_size")
    if block_size not in _squares.BLOCK_SIZES:
        raise ValueError(f"block_size: got {block_size}; expected 64 or 128")
    return block_size


def _length(value: int, name: str) -> int:
    length = integer(value, name)
    if length < 0:
        raise ValueError(f"{name}: got {length}; expected at least 0")
    return length
