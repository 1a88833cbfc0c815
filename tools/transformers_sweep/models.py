"""An architecture's classes, and tiny models of them with random weights."""

import copy
import dataclasses
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

MAX_PARAMETERS = 30_000_000
_FOLDER = Path(transformers.__file__).parent / "models"
_HEADS = r"(\w+_)?heads|(n|num|\w*attention)_head"
_WIDTH = r"(\w+_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model|n_embd|d_embed)|dim|width"
# In these tables, the first pattern that matches a setting's name gives its upper bound.
_SHALLOW = {
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"(\w+_)?(layers|depth)|n_layer|num_(\w+_)?blocks": 2,
}
_SMALL = {
    r"n_group|topk_group|n_shared_experts": 1,
    r"\w*experts?(_per_tok(en)?)?|moe_top_?k|moe_k": 2,
    r"\w*(intermediate|ffn|ff_|mlp_dim|feed_?forward)\w*|d_ff|n_inner|\w+_lora_rank|base_channels": 32,
    r"\w*vocab(_size\w*)?": 128,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": 6,
    r"(mamba_)?(chunk_size|d_state|state_size)": 16,
    r"max_position_embeddings": 2048,
}
# Some defaults are None, though the model needs a number.
_UNSET = r"head_dim|num_key_value_heads|vocab_size|n_(routed|shared)_experts|num_experts(_per_tok)?|top_k_experts"
_UNSET += r"|moe_intermediate_size|prediction_length"


class Recipe(NamedTuple):
    shallow: bool
    head_dim: int | None
    """With None, the head dim stays and the heads become fewer."""
    fills_in: bool = False


# No one way of shrinking suits every architecture, so each is tried in turn.
RECIPES = (
    Recipe(True, 16),
    Recipe(True, 16, fills_in=True),
    Recipe(True, None),
    Recipe(False, 16),
    Recipe(True, 64),
    Recipe(True, 128),
    Recipe(False, None),
)


def architectures() -> list[str]:
    return sorted({path.parent.name for path in _FOLDER.glob("*/modeling_*.py")} - {"auto"})


def classes(architecture: str) -> Iterator[Any]:
    """For each configuration, a tower's included: the model with no head, and one that generates."""
    for path in sorted((_FOLDER / architecture).glob("modeling_*.py")):
        module = importlib.import_module(f"transformers.models.{architecture}.{path.stem}")
        by_config: dict[type, list[Any]] = {}
        for kind in vars(module).values():
            is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
            if is_model and kind.__module__ == module.__name__ and kind.forward is not torch.nn.Module.forward:
                by_config.setdefault(kind.config_class, []).append(kind)
        for kinds in by_config.values():
            kinds.sort(key=lambda kind: (not kind.__name__.endswith(("Model", "Generation")), len(kind.__name__)))
            yield from [kind for kind in kinds if not kind.can_generate()][:1]
            yield from [kind for kind in kinds if kind.can_generate()][:1]


def _shrunk(config: Any, recipe: Recipe) -> Any:
    if isinstance(config, transformers.TimmBackboneConfig):  # timm is optional
        return transformers.ResNetConfig(depths=[1] * 4, hidden_sizes=[32] * 4, out_indices=[2, 3, 4])
    small = {"out_indices": config.out_indices} if hasattr(config, "depths") and hasattr(config, "out_indices") else {}
    for field in dataclasses.fields(config):
        value = _shrunk_setting(config, field, recipe)
        if value is not None:
            small[field.name] = value
    return type(config)(**small)


def _shrunk_setting(config: Any, field: dataclasses.Field[Any], recipe: Recipe) -> Any:
    """None leaves a setting to the configuration, which may derive it from the others."""
    name, value, given = field.name, vars(config).get(field.name), vars(config)
    if isinstance(value, transformers.PreTrainedConfig):
        return _shrunk(value, recipe)
    if value is None and recipe.fills_in and re.fullmatch(_UNSET, name):
        return _bound(name, recipe) or 16
    if name.endswith("softcapping") and value:
        return 1.0
    if type(value) is int:
        heads = getattr(config, "num_attention_heads", None)
        if recipe.head_dim is None and isinstance(heads, int) and re.fullmatch(f"{_HEADS}|{_WIDTH}", name):
            return max(1, value * 2 // heads)
        if re.search(r"token_(id|index)$", name):
            return value if value < 128 else 96 + value % 32
        if name == "image_size" and recipe.head_dim and isinstance(given.get("patch_size"), int):
            return min(value, 8 * given["patch_size"])
        bound = _bound(name, recipe)
        return None if bound is None else min(value, bound)
    if name in ("cross_attention_layers", "attn_layer_indices"):
        return [1]
    if name == "vocabulary_map":
        return {"<image>": 127}
    if not (isinstance(value, list | tuple) and value):
        return None
    if name.endswith("token_id"):
        return [2]
    if recipe.shallow and name == "depths":
        return type(value)(1 for _ in value)
    if recipe.shallow and "depths" not in given and len(value) == getattr(config, "num_hidden_layers", 0) > 2:
        # One layer of each kind, such as sliding and full.
        return [value[0], next((each for each in value if each != value[0]), value[0])]
    return None


def _bound(name: str, recipe: Recipe) -> int | None:
    bounds = _SHALLOW | _SMALL if recipe.shallow else _SMALL
    if dim := recipe.head_dim:
        bounds = bounds | {
            r"\w*(key_value|kv)_heads": 4 if recipe.fills_in else 2,
            _HEADS: 4,
            r"\w*[rn]ope_head_dim|rotary_dim": dim // 2,
            r"\w*head_(dim|size)|d_kv|kv_channels": dim,
            _WIDTH: 4 * dim,
        }
    return next((bound for pattern, bound in bounds.items() if re.fullmatch(pattern, name)), None)


def tiny_config(kind: Any, recipe: Recipe) -> Any:
    config = _shrunk(kind.config_class(), recipe)
    with torch.device("meta"):
        size = sum(each.numel() for each in _construct(kind, config, "eager").parameters())
    if size > MAX_PARAMETERS:
        raise ValueError(f"it has {size} parameters")
    return config


def build(kind: Any, config: Any, attention: str) -> Any:
    """The usual initial weights would hide faults, since they make the softmax even and close gates."""
    torch.manual_seed(0)
    model = _construct(kind, config, attention).float().eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.numel():
                if weight.ndim > 1:
                    weight.normal_(std=weight[0].numel() ** -0.5)
                else:
                    weight.add_(torch.randn_like(weight), alpha=0.2)
    return model


def _construct(kind: Any, config: Any, attention: str) -> Any:
    return kind._from_config(copy.deepcopy(config), attn_implementation=attention, experts_implementation="eager")
