"""Calls of a model, guessed from its signature. Those that "eager" cannot run are dropped by the caller."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

Inputs = dict[str, Any]
Case = Callable[[Any], list[torch.Tensor]]

_LENGTH, _OTHER_LENGTH, _FRAMES, _SAMPLES = 12, 7, 64, 3200


def guesses(model: Any) -> Iterator[Inputs]:
    """Inputs that the model may take, for a batch of two."""
    names = inspect.signature(model.forward).parameters
    tokens = torch.randint(3, 20, (2, _LENGTH))
    text = {name: tokens for name in ("input_ids", "qformer_input_ids") if name in names}
    if text and "bbox" in names:
        text["bbox"] = torch.randint(100, (2, _LENGTH, 4)).sort().values
    target = {"decoder_input_ids": tokens[:, :_OTHER_LENGTH]} if "decoder_input_ids" in names else {}
    if text:
        yield text | target
    for signal in _signals(model.config, names):
        yield signal | target
        if text:
            yield signal | text | target
        if "encoder_hidden_states" in names:
            yield signal | {"encoder_hidden_states": _other_states(model.config)}


def _other_states(config: Any) -> torch.Tensor:
    width = _setting(config.get_text_config(), "encoder_hidden_size", "hidden_size", default=64)
    return torch.randn(2, _OTHER_LENGTH, width)


def _signals(config: Any, names: Mapping[str, Any]) -> Iterator[Inputs]:
    """Images, videos, sounds, series and embeddings."""
    size = _setting(config, "image_size", "img_size", default=64)
    image = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    channels = _setting(config, "num_channels", "in_channels", default=3)
    patch = _setting(config, "patch_size", default=16)
    patch_width = channels * patch**2 if isinstance(patch, int) and isinstance(channels, int) else 1
    frames = _setting(config, "num_frames", default=2)
    bins = _setting(config, "num_mel_bins", "feature_size", "input_feat_per_channel", "input_dim", default=80)
    width = _setting(config, "hidden_size", default=64)
    series = _setting(config, "context_length", default=_FRAMES), _setting(config, "num_input_channels", default=1)
    first = next(iter(names))
    if first != "input_ids" and (grid := next((name for name in names if name.endswith("grid_thw")), None)):
        depth = _setting(config, "temporal_patch_size", "patch_temporal", default=1)
        for shape in ((48, depth * patch_width), (48, channels, patch, patch), (1, 48, channels, patch, patch)):
            yield {first: torch.randn(shape), grid: torch.tensor([[1, 4, 4], [1, 4, 8]])}
    if first == "pixel_values" and "pixel_position_ids" in names:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(2, 1, 1)
        places[1, 18:] = -1
        yield {first: torch.rand(2, 36, patch_width), "pixel_position_ids": places}
    if first == "input_features" and "input_features_mask" in names:
        for length in (_FRAMES, 200):
            real = (torch.arange(length) < torch.tensor([[length], [length // 2]])).long()
            for features in (torch.randn(2, bins, length), torch.randn(2, length, bins)):
                yield {first: features, "input_features_mask": real}
    if "feature_lens" in names:
        yield {first: torch.randn(bins, 3 * _FRAMES), "feature_lens": torch.tensor([2 * _FRAMES, _FRAMES])}
    if "spatial_shapes" in names:
        mask = next(name for name in reversed(list(names)) if name.endswith("attention_mask"))
        real = torch.arange(16) < torch.tensor([[16], [12]])
        yield {
            "pixel_values": torch.randn(2, 16, patch_width),
            "spatial_shapes": torch.tensor([[4, 4], [3, 4]]),
            mask: real,
        }
    if "aspect_ratio_ids" in names:
        tiles = torch.arange(4) < torch.tensor([4, 2]).view(2, 1, 1)
        ratios = {"aspect_ratio_ids": torch.ones(2, 1, dtype=torch.int64), "aspect_ratio_mask": tiles.long()}
        yield {"pixel_values": torch.randn(2, 1, 4, channels, *image)} | ratios
    shapes = {
        "pixel_values": [(channels, *image), (frames, channels, *image)],
        "pixel_values_videos": [(frames, channels, *image)],
        "input_features": [
            (_FRAMES, bins),
            (_FRAMES, 128),
            (bins, _FRAMES),
            (bins, 2 * _setting(config, "max_source_positions", default=1)),
        ],
        "input_values": [(_SAMPLES,), (1, _SAMPLES), (_setting(config, "max_length", default=_FRAMES), bins)],
        "past_values": [series, series[:1]],
        "inputs_embeds": [(_LENGTH, width)],
        "query_embeds": [(_LENGTH, width)],
        "hidden_states": [(_LENGTH, width)],
    }
    for name, options in shapes.items():
        for shape in options if name in names else []:
            if all(isinstance(each, int) for each in shape):
                yield {name: torch.randn(2, *shape)}


def _setting(config: Any, *names: str, default: int) -> Any:
    parts = [config, *(getattr(config, name, None) for name in ("vision_config", "audio_config", "encoder_config"))]
    return next((value for part in parts for name in names if (value := getattr(part, name, None))), default)


def plain(inputs: Inputs) -> Case:
    return functools.partial(_forward, inputs)


def variations(model: Any, inputs: Inputs) -> Iterator[tuple[str, Case]]:
    names = inspect.signature(model.forward).parameters
    main = inputs.get("input_ids", next(iter(inputs.values())))
    padded: dict[str, Inputs] = {}
    if "attention_mask" in names and "attention_mask" not in inputs:
        length = _FRAMES if _FRAMES in main.shape[1:] and "input_features" in inputs else main.shape[1]
        right = (torch.arange(length) < torch.tensor([[length], [length * 2 // 3]])).long()
        masks = {"unpadded": torch.ones_like(right), "right": right, "left": right.flip(1)}
        padded = {side: inputs | {"attention_mask": mask} for side, mask in masks.items()}
    for side, batch in padded.items():
        yield side, plain(batch)
    for name in ("encoder_hidden_states", "cross_attention_states"):
        if name in names:
            yield name, plain(inputs | {name: _other_states(model.config)})
    if model.can_generate():
        yield "decode", functools.partial(_generate, inputs, "dynamic")
        for cache in ("dynamic", "static") if padded else ():
            yield f"left, {cache} cache", functools.partial(_generate, padded["left"], cache)
    yield "BF16", functools.partial(_finite_in_bf16, padded.get("right", inputs))  # last, since it converts the model


def _forward(inputs: Inputs, model: Any) -> list[torch.Tensor]:
    return list(_tensors(model(**copy.deepcopy(inputs))))  # some models write to their inputs


def _finite_in_bf16(inputs: Inputs, model: Any) -> list[torch.Tensor]:
    """Models mix types in ways that FP32 cannot show. The rounding is too coarse to compare more than this."""
    inputs = {name: each.bfloat16() if each.is_floating_point() else each for name, each in inputs.items()}
    return [torch.where(each.isfinite(), 1.0, torch.nan) for each in _forward(inputs, model.bfloat16())]


def _generate(inputs: Inputs, cache: str, model: Any) -> list[torch.Tensor]:
    """The logits of a prefill and two cached steps, on tokens that do not depend on them."""
    steps = model.generate(
        **inputs,
        decoder_start_token_id=3,
        max_new_tokens=3,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda row, tokens: [5 + row],
        forced_eos_token_id=None,
        cache_implementation=cache if cache == "static" else None,
        disable_compile=True,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return list(steps.logits)


def _tensors(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        if output.is_floating_point():
            yield output.detach()
    elif isinstance(output, Mapping):
        # Only "eager" has the weights, which a few models return unasked.
        yield from _tensors([value for name, value in output.items() if not name.endswith("attentions")])
    elif isinstance(output, list | tuple):
        for each in output:
            yield from _tensors(each)
