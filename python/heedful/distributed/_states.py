"""Partial results stay in FP32, and are rounded once at the end."""

from collections.abc import Iterable
from typing import Any

import torch

import heedful
from heedful._torch.ops import default_out_dtype


def finish(outs: Iterable[torch.Tensor], lses: Iterable[torch.Tensor], q: torch.Tensor, **options: Any) -> Any:
    """`merge_states`, but by default into the type that attention gives for `q`."""
    if options.get("out") is None and options.get("out_dtype") is None:
        options["out_dtype"] = default_out_dtype(q)
    return heedful.merge_states(outs, lses, **options)
