"""Listing the visible squares of a mask, for BlockMask's constructors. The same code serves PyTorch and NumPy."""

import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from heedful._frameworks import adapter_for
from heedful._frameworks.base import INT32_MAX, INT32_MIN, Array

BLOCK_SIZES = (64, 128)
SLAB_ELEMENTS = 2**23  # A mask is read in slabs of about this size, which bounds the temporaries.

# A square's code is one of these, or the index of its pattern.
FULL = -1
HIDDEN = -2

Codes: TypeAlias = npt.NDArray[np.int32]
MaskFields: TypeAlias = tuple[Array, Array, int, int, int, Array | None, Array | None]
"""Those of a BlockMask."""


class Squares:
    """Turns squares into codes, keeping each distinct pattern once, and codes into a BlockMask's fields."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._patterns: dict[bytes, int] = {}

    def classify(self, squares: Array) -> Codes:
        """Of booleans `[..., block_size, block_size]`. Only the partial squares leave the device."""
        shows_any, shows_all = squares.any(-1).any(-1), squares.all(-1).all(-1)
        is_partial = shows_any & ~shows_all
        bits = np.packbits(to_host(squares[is_partial]), axis=-1, bitorder="little")
        codes = np.where(to_host(shows_all), FULL, HIDDEN).astype(np.int32)
        codes[to_host(is_partial)] = [self._patterns.setdefault(each.tobytes(), len(self._patterns)) for each in bits]
        return codes

    def fields(self, planes: Iterable[Codes], shape: tuple[int, ...], like: Array) -> MaskFields:
        """`shape` is the dense mask's. `planes` has `[rows, columns]` of codes for each sequence and head in turn."""
        batch, heads, len_q, len_k = shape
        lists = [(np.flatnonzero(row != HIDDEN), row[row != HIDDEN]) for plane in planes for row in plane]
        counts = np.array([len(columns) for columns, _ in lists], np.int32)
        indices, codes = np.full((2, len(lists), counts.max(initial=1)), -1, np.int32)
        for row, (columns, own_codes) in enumerate(lists):
            indices[row, : len(columns)], codes[row, : len(columns)] = columns, own_codes

        size, adapter = self._block_size, adapter_for(like)
        assert adapter is not None
        rows = (batch, heads, -(-len_q // size))
        indices, counts, codes = (x.reshape(rows + x.shape[1:]) for x in (indices, counts, codes))
        listed = adapter.upload(like, indices), adapter.upload(like, counts), len_q, len_k, size
        if not self._patterns:
            return *listed, None, None
        patterns = np.frombuffer(bytearray().join(self._patterns), np.int32).reshape(-1, size, size // 32)
        return *listed, adapter.upload(like, codes), adapter.upload(like, patterns)


def list_dense(mask: Array, block_size: int) -> MaskFields:
    library = _library_of(mask, "mask", ("bool",))
    mask = with_four_axes(mask, "mask", "len_q, len_k")
    strides = mask.strides if library is np else mask.stride()
    mask = mask[tuple(slice(1 if stride == 0 else None) for stride in strides[:2])]
    rows, columns = (-(-length // block_size) for length in mask.shape[2:])
    squares = Squares(block_size)

    def classify(plane: Array) -> Codes:
        codes = np.empty((rows, columns), np.int32)
        step = max(SLAB_ELEMENTS // (max(columns, 1) * block_size**2), 1)
        for first in range(0, rows if columns else 0, step):
            slab = plane[first * block_size : (first + step) * block_size]
            codes[first : first + step] = squares.classify(_cut_into_squares(slab, block_size))
        return codes

    return squares.fields((classify(plane) for sequence in mask for plane in sequence), mask.shape, mask)


def _cut_into_squares(slab: Array, size: int) -> Array:
    """The last query and key are repeated to fill their squares, which then stay full or hidden if they were."""
    len_q, len_k = slab.shape
    rows, columns = -(-len_q // size), -(-len_k // size)
    shape = (rows * size, columns * size)
    padded = np.empty(shape, bool) if isinstance(slab, np.ndarray) else slab.new_empty(shape)
    padded[:len_q, :len_k], padded[:len_q, len_k:] = slab, slab[:, -1:]
    padded[len_q:, :len_k], padded[len_q:, len_k:] = slab[-1:], slab[-1:, -1:]
    return padded.reshape(rows, size, columns, size).swapaxes(1, 2)


def sort_lists(indices: Array, counts: Array | None, rows: int) -> tuple[Array, Array]:
    """Strictly ascending lists and their counts. Entries and counts that are out of range stay so."""
    library = _library_of(indices, "indices", ("int32", "int64"))
    lists = with_four_axes(indices, "indices", "rows of squares, width")
    if lists.shape[2] != rows:
        raise ValueError(f"indices: got shape {list(indices.shape)}; len_q and block_size make {rows} rows of squares")
    unused, width = INT32_MAX, lists.shape[3]  # Unused entries sort last.
    lists = library.where(lists == -1, unused, _to_int32(lists.clip(INT32_MIN, unused - 1)))
    if counts is not None:
        _check_counts(counts, indices, library)
        counts = counts.reshape(lists.shape[:3])
        places = np.arange(width) if library is np else library.arange(width, device=lists.device)
        lists = library.where(places < counts[..., None], lists, unused)

    lists = _sorted(lists)
    later = lists[..., 1:]
    lists = _sorted(library.concatenate([lists[..., :1], library.where(later == lists[..., :-1], unused, later)], -1))
    kept = (lists != unused).sum(-1)
    if counts is not None:
        kept = library.where((counts < 0) | (counts > width), counts.clip(INT32_MIN, INT32_MAX), kept)
    return lists, _to_int32(kept)


def _check_counts(counts: Array, indices: Array, library: Any) -> None:
    is_beside = _library_of(counts, "counts", ("int32", "int64")) is library
    if not is_beside or (library is not np and counts.device != indices.device):
        raise ValueError("counts: it must be of the same library and on the same device as indices")
    if tuple(counts.shape) != tuple(indices.shape[:-1]):
        raise ValueError(f"counts: got shape {list(counts.shape)}; expected {list(indices.shape[:-1])}")


def with_four_axes(array: Array, name: str, last_axes: str) -> Array:
    if not 2 <= array.ndim <= 4:
        raise ValueError(f"{name}: got shape {list(array.shape)}; expected 2 to 4 axes of [batch, heads, {last_axes}]")
    return array[(None,) * (4 - array.ndim)]


def to_host(array: Array) -> npt.NDArray[Any]:
    return np.asarray(array if isinstance(array, np.ndarray) else array.cpu())


def _library_of(array: Array, name: str, dtypes: tuple[str, ...]) -> Any:
    """NumPy or PyTorch, if the array has one of these types. torch.compile traces this."""
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(array, torch.Tensor)
    if not is_tensor and (not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray)):
        raise TypeError(f"{name}: got {type(array).__name__}; expected a PyTorch tensor or a plain NumPy array")
    if str(array.dtype).removeprefix("torch.") not in dtypes:
        raise TypeError(f"{name}: got {array.dtype}; expected {' or '.join(dtypes)}")
    return torch if is_tensor else np


def _sorted(lists: Array) -> Array:
    return np.sort(lists) if isinstance(lists, np.ndarray) else lists.sort().values


def _to_int32(array: Array) -> Array:
    return array.astype(np.int32) if isinstance(array, np.ndarray) else array.int()
