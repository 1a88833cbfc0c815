"""Whatever stands for a number, as a plain one. An array is read at once, which waits for its GPU.

torch.compile traces these functions too.
"""

import math
from typing import Any


def integer(value: Any, name: str, expected: str = "an int") -> int:
    number = _element(value)
    if isinstance(number, bool) or not (isinstance(number, int) or hasattr(number, "__index__")) or _is_array(number):
        raise TypeError(f"{name}: got {type(number).__name__}; expected {expected}")
    return number if isinstance(number, int) else int(number.__index__())


def real(value: Any, name: str) -> float:
    number = _element(value)
    if isinstance(number, bool | str | bytes | bytearray) or _is_array(number):
        raise TypeError(f"{name}: got {type(number).__name__}; expected a number")
    try:
        return float(number)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{name}: got {type(number).__name__}; expected a number that fits a float") from None


def window_bounds(value: Any, name: str) -> tuple[Any, Any]:
    """The two entries of a window, as they were given."""
    if value is None:
        return None, None
    expected = "(left, right), each an int or None"
    if not (value.ndim == 1 if _is_array(value) else isinstance(value, (tuple, list))):
        raise TypeError(f"{name}: got {type(value).__name__}; expected {expected}")
    if len(value) != 2:
        raise ValueError(f"{name}: got {len(value)} values; expected {expected}")
    return value[0], value[1]


def _is_array(value: Any) -> bool:
    return not isinstance(value, (int, float)) and hasattr(value, "ndim") and hasattr(value, "shape")


def _element(value: Any) -> Any:
    return value.item() if _is_array(value) and math.prod(value.shape) == 1 else value
