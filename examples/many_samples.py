"""Draws many samples of one long prompt from a pretrained model on the CPU, and prints what sharing its pages gains.

    pip install 'heedful[transformers]'
    python examples/many_samples.py

Every sample's page table begins with the prompt's pages. heedful notices that, and reads them once for all samples.
`batch_invariant=True` turns the sharing off, which gives the comparison. The exit status is 1 if the two runs' logits
differ. The model is downloaded from the Hugging Face hub.
"""

import argparse
import sys
import time
from typing import Any

import torch
import transformers

import heedful

PAGE_SIZE = 16
TOLERANCE = 1e-3  # on FP32 logits
NOTES = "The keeper climbed the stairs, trimmed the lamp, and wrote down the weather and each ship that passed. "


class PagedSampler:
    """Runs a model over a paged cache, in which each sample has its own pages after those of the prompt."""

    def __init__(self, name: str, prompt: torch.Tensor, samples: int, tokens: int) -> None:
        transformers.AttentionInterface.register("paged-sampler", self.attend)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="paged-sampler"
        )
        # A page that the prompt only begins cannot be shared, since each sample goes on to write in it.
        shared = (len(prompt) - 1) // PAGE_SIZE
        self.shared_tokens = shared * PAGE_SIZE
        own = -(-(len(prompt) + tokens) // PAGE_SIZE) - shared
        own_pages = shared + torch.arange(samples * own).view(samples, own)
        self.page_table = torch.cat([torch.arange(shared).expand(samples, -1), own_pages], 1).int()
        config = self.model.config
        pages = (shared + samples * own, PAGE_SIZE, config.num_key_value_heads, config.head_dim)
        self.caches = torch.empty(config.num_hidden_layers, 2, *pages)

        self.options: dict[str, Any] = {}
        self.attention_seconds = 0.0
        self.feed(prompt[None, : self.shared_tokens], 0)
        self.first_logits = self.feed(prompt[self.shared_tokens :].expand(samples, -1), self.shared_tokens)
        self.prompt_tokens = len(prompt)

    def attend(self, layer: Any, *qkv_and_mask: Any, scaling: float, **_: Any) -> tuple[torch.Tensor, None]:
        q, k, v = (tensor.transpose(1, 2) for tensor in qkv_and_mask[:3])
        k_cache, v_cache = self.caches[layer.layer_idx]
        start = time.perf_counter()
        out = heedful.attention(q, k_cache, v_cache, append=(k, v), scale=scaling, causal=True, **self.options)
        self.attention_seconds += time.perf_counter() - start
        return out, None

    @torch.inference_mode()
    def feed(self, tokens: torch.Tensor, cached: int) -> torch.Tensor:
        """Appends tokens to the first samples, and returns the logits of their next."""
        self.options |= {"page_table": self.page_table[: len(tokens)], "seqlens_k": cached}
        positions = torch.arange(cached, cached + tokens.shape[1])[None]
        return self.model(tokens, position_ids=positions, use_cache=False, logits_to_keep=1).logits[:, 0]

    def step(self, tokens: torch.Tensor, index: int, batch_invariant: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits, and the seconds of attention and of the whole step."""
        self.options["batch_invariant"] = batch_invariant
        self.attention_seconds, start = 0.0, time.perf_counter()
        logits = self.feed(tokens, self.prompt_tokens + index)
        return logits, torch.tensor([self.attention_seconds, time.perf_counter() - start])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--repeats", type=int, default=160, help="of the prompt's sentence (default: 160)")
    parser.add_argument("--samples", type=int, default=32, help="default: 32")
    parser.add_argument("--tokens", type=int, default=12, help="for each sample (default: 12)")
    args = parser.parse_args(argv)
    if min(args.repeats, args.samples, args.tokens) < 1:
        parser.error("each count must be at least 1")

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    prompt = torch.tensor(tokenizer(NOTES * args.repeats + "But one night,").input_ids)
    sampler = PagedSampler(args.model, prompt, args.samples, args.tokens)

    torch.manual_seed(0)
    logits, drawn, difference = sampler.first_logits, [], 0.0
    apart, together = torch.zeros(2, 2)
    for index in range(args.tokens):
        drawn.append(torch.multinomial(logits.softmax(-1), 1))
        # Each step runs twice, and so writes the same slots twice.
        expected, seconds_apart = sampler.step(drawn[-1], index, batch_invariant=True)
        logits, seconds_together = sampler.step(drawn[-1], index, batch_invariant=False)
        apart, together = apart + seconds_apart, together + seconds_together
        difference = max(difference, float((logits - expected).abs().nan_to_num(torch.inf).max()))

    for text in tokenizer.batch_decode(torch.cat(drawn, 1)[:3]):
        print(f"But one night,{text!r}")
    print(f"{args.samples} samples share {sampler.shared_tokens} tokens; logits differ by at most {difference:.1e}")
    for part, before, after in zip(
        ("attention", "whole step"), apart / args.tokens, together / args.tokens, strict=True
    ):
        print(f"{part}: {before * 1e3:.1f} ms apart, {after * 1e3:.1f} ms shared, {before / after:.2f}x")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
