"""Generates text with a pretrained model on heedful and on transformers' eager attention, and compares the two.

    pip install 'heedful[transformers]'
    python examples/generate.py

The prompts form one left-padded batch. In FP32 both give the same greedy tokens, with a dynamic and with a static
cache; the exit status is 1 if they do not. The model is downloaded from the Hugging Face hub.
"""

import argparse
import sys
import time
from typing import Any

import torch
import transformers

import heedful.integrations.transformers  # noqa: F401

PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):",
    "Attention lets each word of a sentence look at the words before it. To compute it, a model first",
)


def generate(model: Any, batch: Any, cache: str, tokens: int) -> tuple[torch.Tensor, float]:
    """The new tokens, and the seconds that they took."""
    settings = {"do_sample": False, "cache_implementation": cache, "disable_compile": True}
    start = time.perf_counter()
    output = model.generate(**batch, min_new_tokens=tokens, max_new_tokens=tokens, **settings).cpu()
    return output[:, -tokens:], time.perf_counter() - start


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="default: three of different lengths")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate for each prompt (default: 32)")
    args = parser.parse_args(argv)
    if args.tokens < 1:
        parser.error(f"--tokens: got {args.tokens}; expected at least 1")

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(list(args.prompts), padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, attn_implementation="heedful"
    )
    generate(model, batch, "dynamic", 1)  # keeps first-use costs out of the timings

    all_same = True
    for cache in ("dynamic", "static"):
        tokens, rates = {}, []
        for attention in ("eager", "heedful"):
            model.set_attn_implementation(attention)
            tokens[attention], seconds = generate(model, batch, cache, args.tokens)
            rates.append(f"{attention} {tokens[attention].numel() / seconds:.1f} tokens/s")
        same = torch.equal(tokens["eager"], tokens["heedful"])
        print(f"{cache} cache: {', '.join(rates)}; {'the same' if same else 'DIFFERENT'} tokens")
        all_same &= same
    for prompt, text in zip(args.prompts, tokenizer.batch_decode(tokens["heedful"]), strict=True):
        print(f"{prompt!r} -> {text!r}")
    return 0 if all_same else 1


if __name__ == "__main__":
    sys.exit(main())
