"""The benchmark's masks, each over a sequence's positions. The rule of one serves the reference and every contender."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from heedful._frameworks.base import Array

Upload: TypeAlias = Callable[[npt.NDArray[np.generic]], Array]
Rule: TypeAlias = Callable[[Array, Array], Array]
"""Whether queries see keys, from arrays of their positions that broadcast."""

IMAGE_PERIOD = 1000
TILE_ROWS, TILE_COLUMNS = 6, 8
WINDOW_TILES = 3


class Ranges(NamedTuple):
    """The first and last key of the query at each position."""

    first: npt.NDArray[np.int64]
    last: npt.NDArray[np.int64]

    def rule(self, upload: Upload) -> Rule:
        first, last = (upload(bound.astype(np.int32)) for bound in self)
        return lambda query, key: (first[query] <= key) & (key <= last[query])

    def keys_seen(self) -> npt.NDArray[np.int64]:
        return self.last - self.first + 1


class Tiles(NamedTuple):
    """Which runs of `size` tokens see which."""

    table: npt.NDArray[np.bool_]
    size: int
    tokens: int

    def rule(self, upload: Upload) -> Rule:
        table, size = upload(self.table), self.size
        return lambda query, key: table[query // size, key // size]

    def keys_seen(self) -> npt.NDArray[np.int64]:
        tile = np.arange(self.tokens) // self.size
        return np.asarray(self.table @ np.bincount(tile))[tile]


def _documents(tokens: int, size: int) -> Ranges:
    """Causal, in documents of 0.5 to 1.5 times `size` tokens."""
    lengths = np.random.default_rng(0).integers(size - size // 2, size + size // 2, 2 * tokens // size, endpoint=True)
    starts = np.append(0, lengths.cumsum())
    positions = np.arange(tokens)
    return Ranges(starts[starts.searchsorted(positions, "right") - 1], positions)


def _images(tokens: int, size: int) -> Ranges:
    """Causal, but the first `size` tokens of each period see each other."""
    positions = np.arange(tokens)
    image_ends = np.minimum(positions - positions % IMAGE_PERIOD + size, tokens)
    return Ranges(np.zeros_like(positions), np.maximum(positions, image_ends - 1))


def _block_causal(tokens: int, size: int) -> Ranges:
    positions = np.arange(tokens)
    return Ranges(np.zeros_like(positions), np.minimum(positions - positions % size + size, tokens) - 1)


def _sliding_tiles(tokens: int, size: int) -> Tiles:
    """Each tile of a video sees the nearest 3 x 3 x 3. At the edges that window moves inwards."""
    count = -(-tokens // size)
    grid = (-(-count // (TILE_ROWS * TILE_COLUMNS)), TILE_ROWS, TILE_COLUMNS)
    table = np.ones((count, count), bool)
    for place, extent in zip(np.unravel_index(np.arange(count), grid), grid, strict=True):
        first = (place - WINDOW_TILES // 2).clip(0, max(extent - WINDOW_TILES, 0))[:, None]
        table &= (first <= place) & (place < first + WINDOW_TILES)
    return Tiles(table, size, tokens)


def _random_tiles(tokens: int, size: int) -> Tiles:
    """An eighth of them, and the diagonal."""
    count = -(-tokens // size)
    return Tiles((np.random.default_rng(0).random((count, count)) < 1 / 8) | np.eye(count, dtype=bool), size, tokens)


def _frames(tokens: int, size: int) -> Tiles:
    """Each frame of a video sees the first, itself, and two on either side."""
    frame = np.arange(-(-tokens // size))
    return Tiles((abs(frame[:, None] - frame) <= 2) | (frame == 0), size, tokens)


PATTERNS: dict[str, Callable[[int, int], Ranges | Tiles]] = {
    "documents": _documents,
    "images": _images,
    "block-causal": _block_causal,
    "sliding-tiles": _sliding_tiles,
    "random-tiles": _random_tiles,
    "frames": _frames,
}
