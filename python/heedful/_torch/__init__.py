"""What the adapters for PyTorch share."""

from typing import Any

import torch

import heedful
from heedful._torch import traced


def api() -> Any:
    """heedful's functions: as custom ops while PyTorch traces, and otherwise without the cost of its dispatcher."""
    return traced if torch.compiler.is_compiling() else heedful


def refuse_dropout(probability: float, name: str) -> None:
    if probability != 0:
        raise ValueError(f"{name}: got {probability}, but heedful has no dropout; pass 0, as a model does after eval()")


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """An input of attention in the type that `torch.autocast` would give it."""
    if not (tensor.is_cpu or tensor.is_cuda) or not torch.is_autocast_enabled(tensor.device.type):
        return tensor
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if eligible else tensor
