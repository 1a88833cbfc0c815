"""A ComfyUI node that switches a model's attention to heedful. It imports nothing of ComfyUI. See docs/comfyui.md."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch

from heedful._torch import autocast, direct, sdpa, warn_once

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]

_OVERRIDE = "optimized_attention_override"
_AROUND_SAMPLING = "outer_sample"
_KNOWN_EXTRAS = {"scale", "enable_gqa", "low_precision_attention", "transformer_options", "_inside_attn_wrapper"}
_FORMS = {
    (sums, q_first, kv_first): direct.form(q_heads_first=q_first, kv_heads_first=kv_first, accumulate=sums)
    for sums in ("fp32", "fp16")
    for q_first in (False, True)
    for kv_first in (False, True)
}


class HeedfulAttention:
    CATEGORY = "advanced/model"
    DESCRIPTION = "Computes the model's attention with heedful."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tooltip = "The narrowest type for sums. fp16 is meant for GeForce cards, and is less accurate."
        return {"required": {"model": ("MODEL",), "accumulate": (["fp32", "fp16"], {"tooltip": tooltip})}}

    def patch(self, model: Any, accumulate: str = "fp32") -> tuple[Any]:
        sdpa.check_accumulate(accumulate)
        reached = False

        # Closures, since ComfyUI deep-copies a model's options, and would part an object from its wrapper.
        def override(original: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
            nonlocal reached
            reached = True
            out = _attend(accumulate, *args, **kwargs)
            return original(*args, **kwargs) if out is None else out

        def sample(sampler: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal reached
            reached = False
            result = sampler(*args, **kwargs)
            if not reached:
                warnings.warn(
                    "heedful was not used: this model takes no override of its attention, or a later node set another",
                    stacklevel=2,
                )
            return result

        patched = model.clone()
        options = patched.model_options["transformer_options"]
        if _OVERRIDE in options and getattr(options[_OVERRIDE], "__module__", None) != __name__:
            warnings.warn("heedful replaces the attention that an earlier node chose for this model", stacklevel=2)
        options[_OVERRIDE] = override
        patched.remove_wrappers_with_key(_AROUND_SAMPLING, "heedful")
        patched.add_wrapper_with_key(_AROUND_SAMPLING, "heedful", sample)
        return (patched,)


def _attend(
    accumulate: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    heads: int,
    mask: torch.Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **extras: Any,
) -> torch.Tensor | None:
    """None for a call that heedful cannot compute. The two `skip` flags mean `[batch, heads, len, dim]`."""
    grouped = bool(extras.get("enable_gqa"))
    if not skip_reshape:
        batch, dim = q.shape[0], q.shape[-1] // heads
        kv_heads = math.prod(k.shape[2:]) // dim if grouped else heads  # Some models have split the heads of K or V.
        q = torch.unflatten(q, -1, (heads, dim))
        k, v = k.reshape(batch, -1, kv_heads, dim), v.reshape(batch, -1, kv_heads, dim)
    if mask is not None and mask.ndim == 3:  # Its first axis is the batch, where SDPA would see heads.
        mask = mask[:, None]
    if attn_precision == torch.float32 or not extras.get("low_precision_attention", True):
        accumulate = "fp32"

    if extras.keys() <= _KNOWN_EXTRAS:
        # The result has the query's order of axes, so flattening it copies nothing.
        q_first, kv_first = bool(skip_output_reshape), bool(skip_reshape)
        form, query = _FORMS[accumulate, q_first, kv_first], q if q_first == kv_first else q.transpose(1, 2)
        out = direct.attempt(form, query, k, v, mask, False, extras.get("scale"), grouped)
        if out is not None:
            return out if skip_output_reshape else out.flatten(2)

    if not skip_reshape:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    q, k, v = autocast(q, k, v)
    unknown = [f"the argument {name}" for name in extras if name not in _KNOWN_EXTRAS]
    lacking = unknown[0] if unknown else sdpa.lack(q, k, v, [] if mask is None else [mask], 0.0, grouped, accumulate)
    if lacking is not None:
        warn_once(f"heedful does not support {lacking}, so ComfyUI's own attention computes such calls")
        return None
    out = sdpa.attend(accumulate, None, q, k, v, mask, scale=extras.get("scale"), enable_gqa=grouped)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


NODE_CLASS_MAPPINGS = {"HeedfulAttention": HeedfulAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"HeedfulAttention": "heedful attention"}
