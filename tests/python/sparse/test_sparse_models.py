"""The heads, widths and lists of real sparse models, over short sequences."""

import pytest

from harness import E4M3, FP32, V3_2, V4, BlockMaskCase, Case, ExtraCacheCase, ListsCase, MlaCase, RangesCase

PAGED = {"k_form": "paged", "page_size": 64, "q_form": "varlen"}
STEPS = {
    "decode": [(1, 700), (1, 40), (1, 333)],
    "drafts": [(2, 700), (2, 333)],
    "prompt": [(21, 500), (1, 300), (9, 9)],
}


def top_k(width, **fields):
    return ListsCase(width, alike=True, past_only=True, **fields)


# An engine that keeps a cache of records turns its lists into slots.
BY_SLOTS = MlaCase([], causal=False, key_lists=ListsCase(256, slots=True, alike=True, holes=0.05), **PAGED)
BY_POSITIONS = MlaCase([], key_lists=top_k(256), strides="fused", **PAGED)
DEEPSEEK_V4 = BY_SLOTS.but(
    heads=64,
    dim=0,
    sink_logits=FP32,
    key_lists=ListsCase(128, slots=True, counts=True),
    extra_cache=ExtraCacheCase(ListsCase(64, counts=True), pages=40, page_size=2),
)
MODELS = {
    "DeepSeek V3.2": BY_SLOTS.but(heads=128, cache_format=V3_2),
    "DeepSeek V3.2 on eight GPUs": BY_SLOTS.but(heads=16, cache_format=V3_2, strides="padded"),
    "DeepSeek V4": DEEPSEEK_V4.but(cache_format=V4, strides="padded"),
    "DeepSeek V4 by a window": DEEPSEEK_V4.but(causal=True, window=(127, 0), key_lists=None),
    "GLM-5": BY_POSITIONS.but(heads=64),
    "GLM-5 on eight GPUs": BY_POSITIONS.but(heads=8, kv_dtype=E4M3, kv_scale=0.75),
    "GLM-5.3-Flash": BY_POSITIONS.but(heads=64, dim=0),
    "Hy4": BY_POSITIONS.but(heads=32, sink_logits=FP32),
    "Qwen4": Case([], heads=24, kv_heads=2, dim=256, causal=True, key_lists=top_k(65, block_size=4), **PAGED),
    "MiniMax M3": Case(
        [],
        heads=64,
        kv_heads=4,
        causal=True,
        kv_dtype=E4M3,
        key_lists=top_k(3, block_size=128, head_axis="h", ascending=True, strides="transposed"),
        **PAGED | {"page_size": 128},
    ),
    "Gemma 3": Case([], heads=8, kv_heads=4, dim=256, key_ranges=RangesCase("spans"), **PAGED),
    "Gemma 4": Case(
        [], heads=8, kv_heads=1, dim=512, window=(127, None), key_ranges=RangesCase("spans", ["last_key"]), **PAGED
    ),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("model", MODELS)
def test_a_step(backend, model, step):
    backend.check(MODELS[model].but(lengths=STEPS[step]))


@pytest.mark.parametrize("alike", [False, True])
@pytest.mark.parametrize("model", ["DeepSeek V3.2 on eight GPUs", "GLM-5", "Qwen4"])
def test_a_prompt_with_the_models_whole_lists(backend, model, alike):
    case = MODELS[model]
    block_size, slots = case.key_lists.block_size, case.key_lists.slots
    lists = ListsCase(2048 // block_size, block_size, slots, alike=alike, past_only=not slots)
    backend.check(case.but(lengths=[(backend.sized(cpu=5, gpu=700), 5000)], key_lists=lists))


@pytest.mark.parametrize("causal", [False, True])
def test_packed_documents(backend, dtype, causal):
    length = backend.sized(cpu=700, gpu=9000)
    backend.check(Case([(length, length)], heads=2, dtype=dtype, causal=causal, key_ranges=RangesCase(mean_length=300)))


@pytest.mark.parametrize("patterns", [None, 2])
@pytest.mark.parametrize("block_size", [64, 128])
def test_a_video_transformers_tiles(backend, block_size, patterns):
    length = backend.sized(cpu=650, gpu=8200)
    mask = BlockMaskCase(block_size, axes="h", density=0.3, patterns=patterns)
    backend.check(Case([(length, length)], heads=3, block_mask=mask))
