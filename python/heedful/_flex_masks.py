"""Reading FlexAttention's BlockMask as its compiled kernels do: the lists decide, and `mask_mod` in partial blocks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.nn.attention.flex_attention import create_mask

from heedful import _squares
from heedful._frameworks.numbers import integer
from heedful._squares import FULL, HIDDEN, Codes, MaskFields, Squares, to_host, with_four_axes

_NAME = "flex_block_mask"


def list_flex(flex: Any, batch: int | None, heads: int | None) -> MaskFields:
    size = _square_size(flex)
    partial = _Lists(flex, "kv", size)
    full = None if flex.full_kv_indices is None else _Lists(flex, "full_kv", size)
    listed = np.broadcast_shapes(partial.counts.shape[:2], full.counts.shape[:2] if full else ())
    is_evaluated = bool(partial.counts.any())
    batch = _extent(flex, "batch", batch, listed[0], is_evaluated)
    heads = _extent(flex, "heads", heads, listed[1], is_evaluated)
    squares, step = Squares(size), max(_squares.SLAB_ELEMENTS // size**2, 1)

    def classify(sequence: int, head: int) -> Codes:
        in_partial = partial.times_listed(sequence, head)
        in_full = full.times_listed(sequence, head) if full else np.zeros_like(in_partial)
        if (in_partial + in_full > 1).any():
            raise ValueError(f"{_NAME}: it lists a block twice, which no mask expresses; list each once")
        codes = np.where(in_full, FULL, HIDDEN).astype(np.int32)
        places = np.argwhere(in_partial)
        for first in range(0, len(places), step):
            slab = places[first : first + step]
            codes[tuple(slab.T)] = squares.classify(_evaluate(flex, sequence, head, slab * size, size))
        return codes

    planes = (classify(*plane) for plane in np.ndindex(batch, heads))
    return squares.fields(planes, (batch, heads, *flex.seq_lengths), flex.kv_indices)


def _square_size(flex: Any) -> int:
    """The largest with which each square lies in one block."""
    for size in reversed(_squares.BLOCK_SIZES):
        if all(side % size == 0 for side in flex.BLOCK_SIZE):
            return size
    raise ValueError(f"{_NAME}.BLOCK_SIZE: got {flex.BLOCK_SIZE}; make the mask with multiples of 64")


class _Lists:
    """The partial blocks' lists, or the full ones'."""

    def __init__(self, flex: Any, prefix: str, square_size: int) -> None:
        self._name = f"{_NAME}.{prefix}_indices"
        self._indices = with_four_axes(getattr(flex, f"{prefix}_indices"), self._name, "rows of blocks, width")
        self.counts = to_host(getattr(flex, f"{prefix}_num_blocks")).reshape(self._indices.shape[:3])
        axes = list(zip(flex.seq_lengths, flex.BLOCK_SIZE, strict=True))
        self._rows, self._columns = (-(-length // side) for length, side in axes)
        self._block_of_square = np.ix_(*(np.arange(0, length, square_size) // side for length, side in axes))
        if self.counts.shape[2] != self._rows:
            raise ValueError(f"{self._name}: got {self.counts.shape[2]} rows; its seq_lengths make {self._rows}")
        if ((self.counts < 0) | (self.counts > self._indices.shape[3])).any():
            raise ValueError(f"{_NAME}.{prefix}_num_blocks: expected counts from 0 to {self._indices.shape[3]}")

    def times_listed(self, sequence: int, head: int) -> npt.NDArray[np.intp]:
        """For each square."""
        plane = sequence % self.counts.shape[0], head % self.counts.shape[1]
        indices = to_host(self._indices[plane])
        rows, places = np.nonzero(np.arange(indices.shape[1]) < self.counts[plane][:, None])
        columns = indices[rows, places]
        if ((columns < 0) | (columns >= self._columns)).any():
            raise ValueError(f"{self._name}: it lists a block outside the {self._columns} that its seq_lengths make")
        times = np.bincount(rows * self._columns + columns, minlength=self._rows * self._columns)
        return times.reshape(self._rows, self._columns)[self._block_of_square]


def _extent(flex: Any, name: str, given: int | None, listed: int, is_evaluated: bool) -> int:
    """Of the batch or head axis. Flex gives `mask_mod` the real index even where the lists broadcast."""
    if given is not None:
        given = integer(given, name)
        if given < 1 or listed not in (1, given):
            expected = "at least 1" if listed == 1 else f"{listed}, as in {_NAME}"
            raise ValueError(f"{name}: got {given}; expected {expected}")
    if listed != 1 or not is_evaluated or not _reads(flex, ("batch", "heads").index(name)):
        return listed
    if given is None:
        raise ValueError(
            f"{name}: mask_mod reads that index, but the lists broadcast over it; pass the queries' {name}"
        )
    return given


class _IndexReadError(Exception):
    pass


class _UnreadableIndex(torch.Tensor):  # type: ignore[misc]
    """Raises at any use but as the model of a new tensor, which is how `and_masks` and `noop_mask` use theirs."""

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (torch.Tensor.new_ones, torch.Tensor.new_zeros, torch.Tensor.device.__get__):
            raise _IndexReadError
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


def _reads(flex: Any, argument: int) -> bool:
    """One call tells, since a `mask_mod` cannot branch on its arguments."""
    indices = list(torch.zeros(4, dtype=torch.int64, device=flex.kv_indices.device))
    indices[argument] = indices[argument].as_subclass(_UnreadableIndex)
    try:
        flex.mask_mod(*indices)
    except _IndexReadError:
        return True
    return False


def _evaluate(flex: Any, sequence: int, head: int, corners: npt.NDArray[np.intp], size: int) -> torch.Tensor:
    """The squares with these first queries and keys. The last query and key stand in for those past the end."""
    device, (len_q, len_k) = flex.kv_indices.device, flex.seq_lengths
    first_q, first_k = torch.as_tensor(corners, device=device).T
    plane = torch.tensor([sequence, head], device=device).unbind()

    def in_square(square: torch.Tensor, _: torch.Tensor, row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
        query, key = first_q[square] + row, first_k[square] + column
        return flex.mask_mod(*plane, query.clamp(max=len_q - 1), key.clamp(max=len_k - 1))

    visible = create_mask(in_square, len(corners), 1, size, size, device)[:, 0]
    if visible.dtype != torch.bool:
        raise TypeError(f"{_NAME}.mask_mod: it returned {visible.dtype}; expected bool")
    return visible
