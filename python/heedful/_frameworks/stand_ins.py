"""What the extension takes in place of an array. binding/stand_ins.cpp reads both by position."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from heedful._frameworks.base import Array


class Placeholder(NamedTuple):
    """An array's description, for planning or explaining a call whose tensors do not exist yet.

    Attributes:
        shape: As the array's will be.
        dtype: Any library's dtype, or a name such as "bfloat16".
        like: Any array of the same library and device, such as the step's lengths.
    """

    shape: Sequence[int]
    dtype: Any
    like: Array


class HeadsFirst(tuple[Array]):
    """`HeadsFirst((x,))` is `x.transpose(1, 2)` for a PyTorch tensor of four axes, at a tenth of the view's cost.

    If the queries come in one, the output is heads-first too: contiguous if they are, or else with its heads innermost.
    """

    __slots__ = ()
