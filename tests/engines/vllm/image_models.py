"""Small random Gemmas that take images, with the tokenizers and processors that vLLM needs for them."""

import models
import tokenizers
import torch
import transformers

_NAMED = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
_EXTRA = {f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "image", "boa", "eoa", "audio")}
_WORDS = [*_NAMED.values(), *_EXTRA.values(), "<|video|>", *("\n" * count for count in (4, 3, 2, 1))]
BOI, EOI, IMAGE = (_WORDS.index(f"<{name}>") for name in ("boi", "eoi", "image"))
FIRST_WORD = len(_WORDS)
_TEXT = {"vocab_size": models.VOCABULARY, "hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.06}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 1024}
_TEXT |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def _tokenizer():
    words = [*_WORDS, *map(str, range(FIRST_WORD, models.VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=_EXTRA, **_NAMED)


def _gemma3(text):
    """An image has 36 tokens."""
    ids = {"boi_token_index": BOI, "eoi_token_index": EOI, "image_token_index": IMAGE}
    vision = _VISION | {"image_size": 24, "patch_size": 4, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=36, **ids)
    images = transformers.Gemma3ImageProcessor(size={"height": 24, "width": 24})
    return config, transformers.Gemma3Processor(images, _tokenizer(), image_seq_length=36)


def _gemma4(text):
    """An image has 64 tokens."""
    text |= {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0, "global_head_dim": 64}
    vision = _VISION | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "default_output_length": 70}
    ids = {"boi_token_id": BOI, "eoi_token_id": EOI, "image_token_id": IMAGE}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, **ids)
    images = transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
    others = {
        "feature_extractor": transformers.Gemma4AudioFeatureExtractor(),
        "video_processor": transformers.Gemma4VideoProcessor(),
    }
    return config, transformers.Gemma4Processor(image_processor=images, tokenizer=_tokenizer(), **others)


def save(name, folder, **text):
    """Returns the model and its processor."""
    torch.manual_seed(0)
    config, processor = {"gemma3": _gemma3, "gemma4": _gemma4}[name](_TEXT | text)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").float().eval()
    for weight_name, weight in model.named_parameters():
        if "mm_input_projection" in weight_name:  # It starts as zeros, which would make all image tokens alike.
            weight.data.normal_(std=0.2)
        weight.data = weight.data.bfloat16().float()
    # vLLM expects the names in Gemma 3's released checkpoints.
    tower = "vision_tower.vision_model." if name == "gemma3" else "vision_tower."
    weights = {key.replace("vision_tower.", tower): weight for key, weight in model.state_dict().items()}
    model.save_pretrained(folder, state_dict=weights, save_original_format=False)
    processor.save_pretrained(folder)
    return model, processor


def exempt_images_from_the_window(monkeypatch):
    """Gives transformers' Gemma 3 the rule of vLLM's. They differ only where an image is longer than the window."""
    code = transformers.models.gemma3.modeling_gemma3
    create = code.create_masks_for_vision_model

    def masks(**arguments):
        made, images = create(**arguments), arguments["block_sequence_ids"][:, None]
        same_image = (images[..., None] == images[..., None, :]) & (images[..., None] >= 0)
        return made | {"sliding_attention": made["sliding_attention"].masked_fill(same_image, 0)}

    monkeypatch.setattr(code, "create_masks_for_vision_model", masks)


@torch.no_grad()
def log_probabilities(model, processor, prompt, images, generated):
    """As `models.log_probabilities`, for a prompt that has all its images' tokens."""
    tokens = torch.tensor([prompt + generated])
    inputs = {}
    if images:
        pictures = processor.image_processor(
            [torch.tensor(each, dtype=torch.uint8) for each in images], return_tensors="pt"
        )
        inputs = {name: value for name, value in pictures.items() if not name.startswith("num_")}
        types = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
        inputs[types] = (tokens == IMAGE).long()
    return model(tokens, **inputs).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
