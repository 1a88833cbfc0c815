"""What the tests share. A `Case` describes a call, and `Backend.check` runs it against the FP64 oracle."""

from .backend import WORKERS, Backend
from .case import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    UINT8,
    V3_2,
    V4,
    BlockMaskCase,
    Case,
    ExtraCacheCase,
    ListsCase,
    MlaCase,
    RangesCase,
    RotaryCase,
    brief,
)

__all__ = [
    "BF16",
    "E4M3",
    "E5M2",
    "FP16",
    "FP32",
    "UINT8",
    "V3_2",
    "V4",
    "WORKERS",
    "Backend",
    "BlockMaskCase",
    "Case",
    "ExtraCacheCase",
    "ListsCase",
    "MlaCase",
    "RangesCase",
    "RotaryCase",
    "brief",
]
