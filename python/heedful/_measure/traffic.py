"""Traffic: attention calls as servers and pipelines make them, drawn from a seed.

Results are compared by seed and row name, so the order of the draws is part of the benchmark's definition.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

from heedful._measure.workload import Workload

ROWS_PER_FAMILY = 12
TABLE_TOKENS = 131_072
MAX_LENGTH = 120_000
MAX_CACHED_TOKENS = 1_000_000


class Decoder(NamedTuple):
    """One GPU's share of a layer."""

    heads: int
    kv_heads: int
    head_dim: int
    window_left: int | None = None


class Encoder(NamedTuple):
    heads: int
    head_dim: int
    len_q: int
    len_k: int
    batches: tuple[int, ...]


DECODERS = {
    "llama-8b": Decoder(32, 8, 128),
    "llama-70b-tp4": Decoder(16, 2, 128),
    "llama-70b-tp8": Decoder(8, 1, 128),
    "qwen2-7b": Decoder(28, 4, 128),
    "qwen3-32b": Decoder(64, 8, 128),
    "qwen3-235b-tp4": Decoder(16, 1, 128),
    "glm-4.5-tp4": Decoder(24, 2, 128),
    "gpt-oss": Decoder(64, 8, 64),
    "gpt-oss-window": Decoder(64, 8, 64, 127),
    "gemma-27b-window": Decoder(32, 16, 128, 1023),
    "gemma-12b": Decoder(16, 8, 256),
    "qwen3-next": Decoder(16, 2, 256),
}
ENCODERS = {
    "vit-l": Encoder(16, 64, 257, 257, (8, 64, 256)),
    "dino-518px": Encoder(16, 64, 1370, 1370, (1, 16)),
    "siglip": Encoder(16, 72, 729, 729, (4, 32)),
    "qwen-vl-window": Encoder(16, 80, 64, 64, (64, 512)),
    "whisper": Encoder(20, 64, 1500, 1500, (1, 16)),
    "bert": Encoder(12, 64, 128, 128, (32, 256)),
    "sd15": Encoder(8, 40, 4096, 4096, (2, 8)),
    "sd15-cross": Encoder(8, 40, 4096, 77, (2, 8)),
    "sdxl": Encoder(20, 64, 1024, 1024, (2, 8)),
    "sdxl-cross": Encoder(20, 64, 1024, 77, (2, 8)),
    "sd3": Encoder(24, 64, 4429, 4429, (1, 2)),
    "wan-cross": Encoder(12, 128, 32760, 512, (1, 2)),
}
MLA_HEADS = {f"h{heads}": heads for heads in (8, 16, 32, 64, 128)}


def draw_traffic(seed: int) -> list[Workload]:
    """Rows named FAMILY-INDEX-MODEL. Each family takes its models in turn, in a shuffled order."""
    random = Random(seed)
    rows = []

    def draw(family: str, draw_row: Callable[[Random, str], Workload], models: list[str]) -> None:
        random.shuffle(models)
        for index in range(ROWS_PER_FAMILY):
            model = models[index % len(models)]
            row = draw_row(random, model)
            rows.append(replace(row, name=f"{family}-{index}-{model}", family=family, quick=index == 0))

    windowless = [name for name, decoder in DECODERS.items() if decoder.window_left is None]
    draw("decode", _decode, list(DECODERS))
    draw("fp8-cache", _fp8_cache, windowless)
    draw("drafts", _drafts, list(DECODERS))
    draw("cache-hits", _cache_hits, list(DECODERS))
    draw("mixed", _mixed, list(DECODERS))
    draw("shared-prefix", _shared_prefix, windowless)
    draw("prompts", _prompts, windowless)
    draw("dense", _dense, list(ENCODERS))
    draw("mla", _mla, list(MLA_HEADS))
    return rows


def _lengths(random: Random, count: int, median: int, spread: float = 0.7) -> list[int]:
    return [max(1, min(MAX_LENGTH, round(random.lognormvariate(0, spread) * median))) for _ in range(count)]


def _cached_lengths(random: Random, batches: Sequence[int]) -> list[int]:
    while True:
        batch, median = random.choice(batches), random.choice((400, 1500, 5000, 20_000))
        if batch * median <= MAX_CACHED_TOKENS:
            return _lengths(random, batch, median)


def _causal(kind: str, decoder: Decoder, lengths: Iterable[tuple[int, int]]) -> Workload:
    """`lengths` holds each sequence's queries and keys."""
    sequences = [[1, len_q, len_k] for len_q, len_k in lengths]
    heads, kv_heads, head_dim, window_left = decoder
    return Workload("", kind, sequences, heads, kv_heads, head_dim, "bfloat16", causal=True, window_left=window_left)


def _step(model: str, lengths: Iterable[tuple[int, int]]) -> Workload:
    return replace(_causal("decode", DECODERS[model], lengths), page_size=16, table_tokens=TABLE_TOKENS)


def _decode(random: Random, model: str) -> Workload:
    return _step(model, [(1, cached) for cached in _cached_lengths(random, (1, 2, 4, 8, 16, 32, 64, 128, 256))])


def _fp8_cache(random: Random, model: str) -> Workload:
    return replace(_decode(random, model), cache_dtype="float8_e4m3fn")


def _drafts(random: Random, model: str) -> Workload:
    """Speculative decoding verifies a few tokens of each sequence."""
    new = random.choice((2, 3, 4, 6, 8))
    return _step(model, [(new, cached + new) for cached in _cached_lengths(random, (1, 2, 4, 8, 16, 32, 64))])


def _cache_hits(random: Random, model: str) -> Workload:
    """A few new turns extend long cached conversations."""
    conversations = _cached_lengths(random, (1, 2, 4, 8))
    turns = _lengths(random, len(conversations), 150, spread=1.0)
    return _step(model, [(new, cached + new) for new, cached in zip(turns, conversations, strict=True)])


def _mixed(random: Random, model: str) -> Workload:
    """Chunks of prompts fill what the decodes leave of a step's token budget."""
    lengths = [(1, cached) for cached in _cached_lengths(random, (8, 16, 32, 64, 128))]
    budget = random.choice((512, 2048, 8192)) - len(lengths)
    while budget > 0:
        new = min(budget, *_lengths(random, 1, 1500, spread=1.0))
        lengths.append((new, new + random.choice((0, 0, 2048, 12_000))))
        budget -= new
    return _step(model, lengths)


def _shared_prefix(random: Random, model: str) -> Workload:
    """Each group of samples or agents shares a prompt, and the groups may share a system prompt."""
    groups, size = random.choice(((1, 16), (1, 64), (1, 256), (4, 8), (8, 16), (16, 8)))
    system = random.choice((0, 2048)) if groups > 1 else 0
    shared = [[0, groups * size, system]] if system else []
    lengths = []
    for group in range(groups):
        prompt = system + random.choice((2048, 4096, 8192, 16_384))
        shared.append([group * size, size, prompt])
        lengths += [(1, prompt + own) for own in _lengths(random, size, random.choice((100, 400)))]
    return replace(_step(model, lengths), shared=shared)


def _prompts(random: Random, model: str) -> Workload:
    """Embedding and reranking send many short prompts in one varlen batch."""
    median = random.choice((40, 120, 400))
    lengths = _lengths(random, random.choice((2048, 8192, 16_384)) // median, median)
    return _causal("prefill", DECODERS[model], zip(lengths, lengths, strict=True))


def _dense(random: Random, model: str) -> Workload:
    heads, head_dim, len_q, len_k, batches = ENCODERS[model]
    sequences = [[random.choice(batches), len_q, len_k]]
    return Workload("", "prefill", sequences, heads, heads, head_dim, "bfloat16", causal=False)


def _mla(random: Random, model: str) -> Workload:
    new = random.choice((1, 1, 2, 3))
    lengths = [(new, cached + new) for cached in _cached_lengths(random, (1, 4, 16, 32, 64, 128))]
    row = _causal("mla", Decoder(MLA_HEADS[model], 1, 576), lengths)
    return replace(row, head_dim_v=512, page_size=64, table_tokens=TABLE_TOKENS)
