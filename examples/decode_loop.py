"""Continuous batching over a paged cache, for a small random transformer.

Each step is one ragged batch of prompts and single tokens. Each layer makes one attention call, which rotates the new
queries and keys, appends to the cache and attends; all layers share one plan. On a GPU the whole step is captured
once in a CUDA graph and replayed with new lengths. Every finished request is checked against plain PyTorch.

    python examples/decode_loop.py [--device cpu]
"""

import argparse
import collections
import itertools
import math
import random
import sys
from collections.abc import Callable
from typing import Any

import torch

import heedful

VOCABULARY, LAYERS, HEADS, KV_HEADS, DIM = 256, 3, 8, 2, 64
WIDTH = HEADS * DIM
BATCH, STEP_TOKENS = 4, 48  # the most requests and tokens in a step
PAGE_SIZE, MAX_LENGTH = 16, 128
TOLERANCE = 5e-3  # on a token's logits, after FP16 attention in every layer

Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Model:
    """Attention layers with random weights. The caller says how to attend."""

    def __init__(self, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)

        def weights(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator).to(device)

        self.embedding = weights(VOCABULARY, WIDTH)
        self.to_qkv = weights(LAYERS, WIDTH, (HEADS + 2 * KV_HEADS) * DIM) / math.sqrt(WIDTH)
        self.from_heads = weights(LAYERS, WIDTH, WIDTH) / math.sqrt(WIDTH)
        self.to_logits = weights(WIDTH, VOCABULARY) / math.sqrt(WIDTH)
        angles = torch.arange(MAX_LENGTH)[:, None] * 10000.0 ** (-torch.arange(0, DIM, 2) / DIM)
        self.cos, self.sin = angles.cos().to(device), angles.sin().to(device)

    def project(self, layer: int, x: torch.Tensor) -> list[torch.Tensor]:
        """Q, K and V, as slices of one buffer."""
        qkv = (x @ self.to_qkv[layer]).half().unflatten(-1, (-1, DIM))
        return list(qkv.split([HEADS, KV_HEADS, KV_HEADS], -2))

    def logits(self, tokens: torch.Tensor, attend: Attend) -> torch.Tensor:
        x = self.embedding[tokens]
        for layer in range(LAYERS):
            x = x + attend(layer, *self.project(layer, x)).flatten(-2).float() @ self.from_heads[layer]
        return x @ self.to_logits


class Request:
    def __init__(self, prompt: list[int], length: int) -> None:
        self.tokens = prompt
        self.length = length  # of the prompt and its answer together
        self.cached = 0
        self.pages: list[int] = []
        self.logits: list[torch.Tensor] = []


class Engine:
    """Owns the cache, and the fixed buffers from which a captured step reads its tokens and lengths."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model = model
        pages_per_request = MAX_LENGTH // PAGE_SIZE
        self.free_pages = list(range(BATCH * pages_per_request))
        cache_shape = (LAYERS, len(self.free_pages), PAGE_SIZE, KV_HEADS, DIM)
        self.k_cache = torch.empty(cache_shape, dtype=torch.float16, device=device)
        self.v_cache = torch.empty_like(self.k_cache)

        self.tokens = torch.zeros(STEP_TOKENS, dtype=torch.int32, device=device)
        self.offsets = self.tokens.new_zeros(BATCH + 1)
        self.cached = self.tokens.new_zeros(BATCH)
        self.page_table = self.tokens.new_zeros(BATCH, pages_per_request)
        self.logits = torch.empty(STEP_TOKENS, VOCABULARY, device=device)
        self.options: dict[str, Any] = {
            "causal": True,
            "cu_seqlens_q": self.offsets,
            "cu_seqlens_new": self.offsets,
            "seqlens_k": self.cached,
            "page_table": self.page_table,
            "rotary": heedful.Rotary(model.cos, model.sin),
        }
        q, k, v = model.project(0, model.embedding[self.tokens])
        self.plan = heedful.plan(q, self.k_cache[0], self.v_cache[0], append=(k, v), **self.options)
        self.run = capture(self.forward) if device.type == "cuda" else self.forward

    def attend(self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        k_cache, v_cache = self.k_cache[layer], self.v_cache[layer]
        return heedful.attention(q, k_cache, v_cache, append=(k, v), plan=self.plan, **self.options)

    def forward(self) -> None:
        self.plan.update()
        self.logits.copy_(self.model.logits(self.tokens, self.attend))

    def step(self, requests: list[Request]) -> None:
        """Feeds each request's uncached tokens, as many as fit, and extends those that are then fully cached."""
        fed: list[list[int]] = []
        for request in requests:
            fed.append(request.tokens[request.cached :][: STEP_TOKENS - sum(map(len, fed))])
            while len(request.pages) * PAGE_SIZE < request.cached + len(fed[-1]):
                request.pages.append(self.free_pages.pop())

        offsets = list(itertools.accumulate(map(len, fed), initial=0))
        fill(self.tokens, list(itertools.chain(*fed)), padding=0)
        fill(self.offsets, offsets, padding=offsets[-1])  # unused sequences have no tokens
        fill(self.cached, [request.cached for request in requests], padding=0)
        for row, request in zip(self.page_table, requests, strict=False):
            fill(row, request.pages, padding=-1)
        self.run()

        for request, (first, end) in zip(requests, itertools.pairwise(offsets), strict=True):
            request.logits.append(self.logits[first:end].clone())
            request.cached += end - first
            if request.cached == len(request.tokens):
                request.tokens.append(int(self.logits[end - 1].argmax()))
        heedful.check_errors()


def fill(buffer: torch.Tensor, numbers: list[int], padding: int) -> None:
    buffer.copy_(torch.tensor(numbers + [padding] * (len(buffer) - len(numbers))))


def capture(work: Callable[[], None]) -> Callable[[], None]:
    work()  # cuBLAS sets itself up on first use, which a capture would not allow
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        work()
    replay: Callable[[], None] = graph.replay
    return replay


def error_of(request: Request, model: Model) -> float:
    """The worst relative error of a token's logits, against one pass of plain PyTorch with no cache."""
    cos, sin = model.cos[: request.cached, None], model.sin[: request.cached, None]

    def rotate(x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def attend(_layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.transpose(0, 1) for x in (rotate(q), rotate(k), v.float()))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(0, 1)

    wanted = model.logits(torch.tensor(request.tokens[: request.cached], device=cos.device), attend)
    return float(((torch.cat(request.logits) - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    has_gpu = torch.cuda.is_available() and any(info.usable for info in heedful.backends() if info.device == "cuda")
    parser.add_argument("--device", type=torch.device, default="cuda" if has_gpu else "cpu")
    device = parser.parse_args(argv).device

    model = Model(device)
    engine = Engine(model, device)
    dice = random.Random(0)
    prompts = [dice.choices(range(VOCABULARY), k=dice.randint(3, 90)) for _ in range(10)]
    waiting = collections.deque(Request(prompt, len(prompt) + dice.randint(4, 30)) for prompt in prompts)
    running: list[Request] = []
    steps = failures = 0
    while waiting or running:
        while waiting and len(running) < BATCH:
            running.append(waiting.popleft())
        engine.step(running)
        steps += 1
        for request in [request for request in running if len(request.tokens) == request.length]:
            running.remove(request)
            engine.free_pages += request.pages
            error = error_of(request, model)
            failures += not error <= TOLERANCE
            print(f"step {steps:3}: finished a request of {request.length:3} tokens, error {error:.1e}")
    print(f"{len(prompts) - failures} of {len(prompts)} requests agree with PyTorch on {device}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
