"""Prefill, decode and MLA in FP16, for compute-sanitizer. Only heedful launches, and its outputs are uninitialised.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool TOOL python tests/python/under_sanitizer.py sm90
"""

import sys

import torch

import heedful

MAX_ERROR = 1e-2  # against the CPU; the suite has the real bounds
PAGE = 16


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


def integers(values):
    return torch.as_tensor(values, dtype=torch.int32)


def pages(lengths):
    """The options of a paged call, and its cache's leading axes."""
    each = -(-max(lengths) // PAGE)
    table = integers(torch.randperm(len(lengths) * each)).view(len(lengths), each)
    return {"page_table": table, "seqlens_k": integers(lengths)}, (table.numel(), PAGE)


def padding(batch, keys):
    return torch.arange(keys) >= torch.randint(keys, (batch, 1, 1, 1))


def prompt(dim, **options):
    return heedful.attention, [normal(1, 300, heads, dim) for heads in (4, 2, 2)], options


def step(lengths, queries=1, heads=8, cache_type=torch.float16, **options):
    paging, axes = pages(lengths)
    caches = [normal(*axes, 2, 128, dtype=cache_type) for _ in "kv"]
    return heedful.attention, [normal(len(lengths), queries, heads, 128), *caches], paging | options


def mla(lengths, heads):
    paging, axes = pages(lengths)
    queries = [normal(len(lengths), 1, heads, dim) for dim in (512, 64)]
    return heedful.mla_decode, [*queries, normal(*axes, 512), normal(*axes, 64)], paging | {"scale": 0.04}


def calls():
    offsets = integers([0, 200, 201, 300])
    varlen = [normal(300, heads, 64) for heads in (4, 2, 2)]
    return {
        "causal prompt": prompt(128, causal=True),
        "softcap": prompt(256, softcap=30.0),
        "ragged prompts": (heedful.attention, varlen, {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}),
        "many short prompts": (heedful.attention, [normal(170, 20, 4, 64)] * 3, {"sm_margin": 1}),
        "cross-attention": (heedful.attention, [normal(40, tokens, 8, 40) for tokens in (300, 77, 77)], {}),
        "padded prompts": (heedful.attention, [normal(8, 512, 16, 64)] * 3, {"mask": padding(8, 512)}),
        "padded step": (
            heedful.attention,
            [normal(3, tokens, 2, 128) for tokens in (1, 900, 900)],
            {"mask": padding(3, 900)},
        ),
        "prompt over an FP8 cache": step([200], queries=70, cache_type=torch.float8_e4m3fn),
        "prompts over long caches": step([3000, 2500], queries=40),
        "FP16 sums": prompt(64, accumulate="fp16"),
        "step": step([900, 1, 70]),
        "step of many sequences": step([1 + index % 70 for index in range(270)]),
        "step of many heads": step([900, 1, 70], heads=94),
        "append": step([300, 5], append=(normal(2, 1, 2, 128),) * 2, seqlens_k=integers([299, 4])),
        "MLA of one sequence": mla([500], 64),
        "MLA of few heads": mla([1200, 3, 0, 90], 16),
        "MLA of many": mla([400] + [3] * 17, 128),
    }


def on_gpu(value):
    if isinstance(value, tuple):
        return tuple(map(on_gpu, value))
    return value.cuda() if torch.is_tensor(value) else value


def main(backend):
    torch.manual_seed(0)
    for name, (function, tensors, options) in calls().items():
        moved = {option: on_gpu(value) for option, value in options.items()}
        out = function(*map(on_gpu, tensors), **moved, backend=backend).cpu().float()
        heedful.check_errors()
        expected = function(*tensors, **options).float()
        error = float((out - expected).norm() / expected.norm())
        print(f"{name}: error {error:.1e}", flush=True)
        assert error < MAX_ERROR


if __name__ == "__main__":
    main(sys.argv[1])
