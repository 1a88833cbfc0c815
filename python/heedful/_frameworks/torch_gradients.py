"""heedful has no backward pass. What it writes still joins autograd's graph, so that no gradient goes missing."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch._C._autograd import CreationMeta, _set_creation_meta
from torch.autograd import forward_ad


def needs_gradients(tensor: torch.Tensor) -> bool:
    return bool(tensor.requires_grad and torch.is_grad_enabled())


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def refuse_tangent(tensor: torch.Tensor, name: str) -> None:
    if has_tangent(tensor):
        raise ValueError(f"{name}: it requires gradients in forward mode, which heedful does not compute; detach it")


def check_targets(targets: Mapping[str, Any], sources: Iterable[torch.Tensor]) -> None:
    """Raises, before anything is written, if `bar_backward` could not follow."""
    if not any(map(needs_gradients, sources)):
        return
    for name, target in targets.items():
        if not isinstance(target, torch.Tensor):
            obstacle = "no PyTorch tensor"
        elif target.is_inference():
            obstacle = "an inference tensor"
        elif _is_trained(target):
            obstacle = "a leaf of autograd's graph, or a view of one"
        else:
            continue
        raise ValueError(
            f"{name}: a tensor of this call requires gradients, but autograd cannot record a write to this one, which"
            f" is {obstacle}; call under torch.no_grad() or torch.inference_mode()"
        )


def bar_backward(targets: Mapping[str, torch.Tensor], sources: Iterable[torch.Tensor]) -> None:
    """Records that `targets` were written from `sources`, by an operation whose backward pass raises."""
    sources = list(filter(needs_gradients, sources))
    if not sources:
        return
    for target in targets.values():  # one at a time, since a function that writes to a view may have no other result
        if target.is_floating_point():
            HeedfulNoGradient.apply(_as_target(target), *map(_as_source, sources))


def _as_target(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd refuses writes to views from unbind() or no_grad(), which caches often are.

    It fears for the view's own backward function, which a pass that raises has no use for.
    """
    if not tensor._is_view():
        return tensor
    if tensor.output_nr != 0:  # it cannot give such a view a new history
        return tensor._base
    _set_creation_meta(tensor, CreationMeta.DEFAULT)
    return tensor


def _as_source(tensor: torch.Tensor) -> torch.Tensor:
    """Such a view also loses its history when any part of its base is written."""
    try:
        _ = tensor.grad_fn
    except RuntimeError:
        return tensor._base
    return tensor


def _is_trained(tensor: torch.Tensor) -> bool:
    owner = tensor._base if tensor._is_view() and tensor._base.requires_grad else tensor
    return bool(owner.requires_grad and owner.is_leaf)


class HeedfulNoGradient(torch.autograd.Function):  # type: ignore[misc]
    """Its name shows in a result's `grad_fn`."""

    @staticmethod
    def forward(context: Any, target: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(target)
        context.inputs = [(each.shape, each.device, each.dtype) for each in (target, *sources)]
        return target

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # torch.compile traces this along with the forward pass, so it is an op that raises, and only when it runs.
        never = torch.ops.heedful.no_backward(gradient)
        return tuple(never.to(device, dtype).expand(shape) for shape, device, dtype in context.inputs)


def _refuse_backward(gradient: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        "heedful computes no gradients, but the backward pass reached a tensor that it wrote;"
        " train with another attention, or detach heedful's results"
    )


torch.library.define("heedful::no_backward", "(Tensor gradient) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
torch.library.impl("heedful::no_backward", ("cpu", "cuda"), _refuse_backward)
torch.library.register_fake("heedful::no_backward", lambda gradient: gradient.new_empty(()))
