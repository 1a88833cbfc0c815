"""Whether continuous batching would give a model's own results.

It replaces the model's masks and positions with its own, and transformers does not ask whether they fit.
"""

import inspect
from typing import Any

import torch

from heedful._torch import sdpa
from heedful.integrations.transformers._implicit_mask import ImplicitMask

KEYWORD = "heedful_probe"
"""Under this keyword a list travels to each layer's attention, which adds its `(module, mask, bias, listed keys)`."""


def obstacle(model: Any) -> str | None:
    """What stands in the way, found by a forward pass of two tokens."""
    like = torch.empty(1, dtype=model.dtype, device=model.device)
    if (lack := sdpa.lack(like, like, like, [], 0.0)) is not None:
        return f"heedful does not support {lack}"
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return "it takes no position_ids"

    seen: list[tuple[Any, Any, Any, Any]] = []
    tokens = torch.arange(2, device=model.device)[None]
    with torch.no_grad():
        model(input_ids=tokens, position_ids=tokens, use_cache=False, **{KEYWORD: seen})
    config = model.config.get_text_config()
    if [getattr(module, "layer_idx", None) for module, *_ in seen] != list(range(config.num_hidden_layers)):
        return "its layers do not each attend once, with the keywords that the model was given"

    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    for layer, (_, mask, bias, listed) in enumerate(seen):
        if listed is not None:
            return f"layer {layer} is sparse"
        left = window - 1 if window and (kinds is None or kinds[layer] == "sliding_attention") else None
        if bias is not None or not isinstance(mask, ImplicitMask):
            return f"layer {layer} needs a dense mask or a position bias"
        if not mask.rules.causal or mask.rules.window[0] != left:
            return f"layer {layer} is not causal, or its window is not that of the configuration"
    return None
