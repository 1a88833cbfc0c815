"""Captures Q, K and V, after rotary, from the layers of a pretrained language model reading a real text.

    pip install torch transformers
    python examples/capture_qkv.py captures
    heedful run --causal captures/layer00-bfloat16.safetensors

Each file holds `q`, `k` and `v` as [1, tokens, heads, dim]. The model is downloaded from the Hugging Face hub.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import safetensors.torch
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
Capture = tuple[dict[str, torch.Tensor], float]  # q, k and v, and the softmax scale


def load(names: tuple[str, ...]) -> tuple[str, Any, Any]:
    """The first of these models that can be had: its name, the model, and its tokenizer."""
    for name in names:
        try:
            model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
            return name, model, transformers.AutoTokenizer.from_pretrained(name)
        except OSError as error:
            print(f"cannot load {name}: {error}")
    raise SystemExit("no model could be loaded; name another, or a folder, with --model")


def capture_layers(model: Any, tokens: torch.Tensor) -> list[Capture]:
    """Runs the model, and keeps what each layer hands to its attention function."""
    captures: list[Capture] = []

    def record(module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *args: Any, **options: Any) -> Any:
        tensors = {name: x.transpose(1, 2).contiguous() for name, x in zip("qkv", (q, k, v), strict=True)}
        captures.append((tensors, options.get("scaling") or q.shape[-1] ** -0.5))
        return sdpa_attention_forward(module, q, k, v, *args, **options)

    transformers.AttentionInterface.register("record", record)
    model.set_attn_implementation("record")
    with torch.inference_mode():
        model(tokens, use_cache=False)
    return captures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write the files")
    parser.add_argument("--model", help=f"a name on the hub, or a folder (default: {', else '.join(MODELS)})")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: a chapter of Python's language reference)")
    parser.add_argument("--tokens", type=int, default=1024, help="how many of the text's tokens (default: 1024)")
    parser.add_argument("--layers", type=int, nargs="+", help="default: the first, two in the middle, and the last")
    types = ["bfloat16", "float16", "float32"]
    parser.add_argument("--dtypes", nargs="+", choices=types, default=types[:2], help="default: both 16-bit types")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error(f"--tokens: got {args.tokens}; expected at least 1")
    if args.text and not args.text.is_file():
        parser.error(f"--text: {args.text} is not a file")

    text = args.text.read_text(encoding="utf-8") if args.text else topics["execmodel"]
    name, model, tokenizer = load((args.model,) if args.model else MODELS)
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=args.tokens).input_ids
    max_tokens = min(tokens.shape[1], model.config.max_position_embeddings)
    if max_tokens < args.tokens:
        parser.error(f"--tokens: got {args.tokens}; this text and model allow at most {max_tokens}")
    last = model.config.num_hidden_layers - 1
    layers = args.layers or sorted({0, last // 3, 2 * last // 3, last})
    if not all(0 <= layer <= last for layer in layers):
        parser.error(f"--layers: got {layers}; {name} has layers 0 to {last}")
    paths = {(i, dtype): args.folder / f"layer{i:02}-{dtype}.safetensors" for i in layers for dtype in args.dtypes}
    for path in filter(Path.exists, paths.values()):
        parser.error(f"{path} exists; remove it, or name another folder")

    captures = capture_layers(model, tokens)
    args.folder.mkdir(parents=True, exist_ok=True)
    for (layer, dtype), path in paths.items():
        tensors, scale = captures[layer]
        metadata = {"model": name, "layer": str(layer), "causal": "true", "scale": repr(scale)}
        safetensors.torch.save_file({key: x.to(getattr(torch, dtype)) for key, x in tensors.items()}, path, metadata)
        print(f"{path}: " + ", ".join(f"{key} {list(x.shape)}" for key, x in tensors.items()))


if __name__ == "__main__":
    main()
