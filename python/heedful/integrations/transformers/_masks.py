"""A model's mask as rules and lengths where they can say it, and otherwise as the tensor that the model expects."""

import functools
import sys
from typing import Any

import torch
from transformers import PreTrainedModel, masking_utils
from transformers.utils.import_utils import is_tracing

from heedful.integrations.transformers import _packed
from heedful.integrations.transformers._implicit_mask import ImplicitMask, Rules


def make_mask(*, attention_mask: Any = None, config: Any = None, **request: Any) -> Any:
    if isinstance(attention_mask, ImplicitMask):  # for a static cache, generate() makes it ahead of the model
        return attention_mask
    # Layers that can run FlashAttention or SDPA can do without a tensor, and the latter take a boolean one.
    flash, sdpa = _declared_support(type(config))
    rules = _rules(config, **request) if flash or sdpa else None
    if rules is not None:
        rules = _with_lengths(rules, attention_mask, **request)
        hides_keys = rules.causal or rules.window[0] is not None or rules.has_padding()
        if not hides_keys and rules.sequences is None and request.get("allow_is_bidirectional_skip"):
            return None  # as in "eager"
        shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
        dtype = torch.bool if sdpa else request.get("dtype", torch.float32)
        device = torch.device(request.get("device", "cpu"))
        return ImplicitMask(rules, shape, dtype, device)
    request["allow_is_causal_skip"] = False  # as in "eager", no mask means that every key is visible
    dense = masking_utils.sdpa_mask if sdpa else masking_utils.eager_mask
    return dense(attention_mask=attention_mask, config=config, **request)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _declared_support(config_class: type) -> tuple[bool, bool]:
    return _inspect_model_code(config_class)


@functools.cache
def _inspect_model_code(config_class: type) -> tuple[bool, bool]:
    """Whether the model of such a configuration supports FlashAttention, and whether it supports SDPA."""
    for base in config_class.__mro__:
        classes = _classes_of(base.__module__.replace(".configuration_", ".modeling_"))
        models = [kind for kind in classes if issubclass(kind, PreTrainedModel)]
        if models:
            # The towers of one model may differ, and a boolean mask in the wrong one goes unnoticed.
            tower = [kind for kind in models if kind.config_class is base] or models
            return any(kind._supports_flash_attn for kind in models), any(kind._supports_sdpa for kind in tower)
    return False, False


def _classes_of(module_name: str) -> list[Any]:
    names = vars(sys.modules[module_name]) if module_name in sys.modules else {}
    own = [value for value in names.values() if isinstance(value, type) and value.__module__ == module_name]
    # transformers accepts any registered name for such a model, which would then never call heedful.
    if "ALL_ATTENTION_FUNCTIONS" not in names and any(kind.__name__.endswith("Attention") for kind in own):
        raise ValueError(
            f'attn_implementation: got "heedful", but {module_name} computes its own attention; use "eager"'
        )
    return own


def _rules(
    config: Any,
    *,
    q_length: int,
    kv_length: int,
    mask_function: Any = masking_utils.causal_mask_function,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    **_: Any,
) -> Rules | None:
    """The rules that `mask_function` stands for, or None.

    A skip is forbidden when a pattern is laid over the usual one, when the model needs a tensor, and in each decoding
    step of a static cache. With one query the rules serve, since they become a tensor for a model that reads them.
    """
    if q_length == kv_length and (packed := _packed.rules_of(mask_function)) is not None:
        return packed
    decoding = q_length == 1 and not use_vmap
    if not (allow_is_causal_skip or allow_is_bidirectional_skip or decoding):
        return None
    if mask_function is masking_utils.causal_mask_function:
        return Rules(True, (None, None))
    if mask_function is masking_utils.bidirectional_mask_function:
        return Rules(False, (None, None))
    if local_size is None or local_size == getattr(config, "attention_chunk_size", None):
        return None
    if allow_is_bidirectional_skip:
        return Rules(False, (local_size, local_size)) if q_length == kv_length else None
    return Rules(True, (local_size - 1, None)) if allow_is_causal_skip or kv_length <= local_size else None


def _with_lengths(
    rules: Rules,
    padding: torch.Tensor | None,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    device: Any = "cpu",
    **_: Any,
) -> Rules:
    # Slots up to the last query's own. A static cache has more, and keeps its offset in a tensor.
    used = q_offset + q_length - kv_offset if rules.causal else kv_length
    if isinstance(used, torch.Tensor) or used != kv_length:
        rules = rules._replace(seqlens_k=_int32(torch.zeros(batch_size, dtype=torch.int32, device=device) + used))
    if padding is None:
        return rules

    real = masking_utils.prepare_padding_mask(padding, kv_length, kv_offset)[:, kv_offset : kv_offset + kv_length]
    by_mask = rules._replace(mask=real[:, None, None, :])
    if is_tracing(real):
        return by_mask
    slots = torch.arange(kv_length, device=device)
    live = slots < used
    real = real & live
    counts = real.sum(1, keepdim=True)
    patterns = (live, live & (slots >= used - counts), slots < counts)
    # The one wait for the GPU, shared by all layers.
    facts = [*((real == each).all() for each in patterns), (counts == 0).any()]
    unpadded, on_the_left, on_the_right, has_empty_sequence = torch.stack(facts).tolist()
    if unpadded:
        return rules
    if has_empty_sequence:  # lengths would not tell the layers to look for empty rows
        return by_mask
    if on_the_left:
        return rules._replace(leftpad_k=_int32(used - counts))
    # With the last keys cut off, queries can line up only at the start, which is right if none came before them.
    if on_the_right and (not rules.causal or used == q_length):
        return rules._replace(seqlens_k=_int32(counts), align="start")
    return by_mask


def _int32(lengths: torch.Tensor) -> torch.Tensor:
    return lengths.flatten().to(torch.int32)
