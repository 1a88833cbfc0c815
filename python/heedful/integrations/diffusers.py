"""`enable(pipeline)` has a diffusers pipeline or model compute its attention with heedful.

Each layer keeps its processor, with any weights of an adapter; only the processor's call of PyTorch is rerouted.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch

from heedful._frameworks.torch_adapter import refuse_gradients
from heedful._torch import refuse_dropout, sdpa

MOST_FP16_DIM = 128


def enable(target: Any, *, accumulate: Literal["fp32", "fp16"] = "fp32") -> None:
    """Switches every attention layer of a pipeline or a model.

    `accumulate` is as in `heedful.attention`. "fp16" is for the layers with head dims up to 128, so not for a VAE's.
    """
    for layer in _attention_layers(target):
        if not hasattr(layer, "_heedful_accumulate"):
            layer.forward = functools.partial(_forward, layer, layer.forward)
        layer._heedful_accumulate = accumulate


def disable(target: Any) -> None:
    """Undoes `enable`."""
    for layer in _attention_layers(target):
        # The wrapper stays, since an offloading hook may have wrapped it in turn.
        if hasattr(layer, "_heedful_accumulate"):
            layer._heedful_accumulate = None


def _attention_layers(target: Any) -> list[torch.nn.Module]:
    parts = [target] if isinstance(target, torch.nn.Module) else getattr(target, "components", {}).values()
    models = [part for part in parts if isinstance(part, torch.nn.Module)]
    layers = [layer for model in models for layer in model.modules() if hasattr(layer, "set_processor")]
    if not layers:
        raise TypeError(
            f"target: got a {type(target).__name__} with no attention processor; expected a diffusers pipeline or model"
        )
    return layers


def _forward(layer: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if layer._heedful_accumulate is None:
        return forward(*args, **kwargs)
    route = sdpa.Route(functools.partial(_attend, layer._heedful_accumulate))
    with route:
        result = forward(*args, **kwargs)
    if not route.used:
        sdpa.warn_once(
            f"heedful is not used by {type(layer.processor).__name__}, which did not call scaled_dot_product_attention;"
            ' use the default processor and the attention back end "native"'
        )
    return result


def _attend(
    accumulate: str,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    refuse_dropout(dropout_p, "dropout_p")
    for name, tensor in (("query", query), ("key", key), ("value", value), ("attn_mask", attn_mask)):
        if tensor is not None:
            refuse_gradients(tensor, name)
    if accumulate == "fp16" and max(query.shape[-1], value.shape[-1]) > MOST_FP16_DIM:
        accumulate = "fp32"
    return sdpa.attend(accumulate, query, key, value, attn_mask, dropout_p, *args, **kwargs)
