"""Small sparse models, whose queries choose fewer keys than they could see, give the results of "eager"."""

import dataclasses

import pytest
import torch

from expectations import assert_as_close_as_the_default, assert_attends, goes_to_pytorch
from harness import FP32
from tiny_transformers import SMALL, VOCABULARY, assert_as_eager, assert_no_mask, build, integration, transformers

LENGTH, STEPS, TOP = 27, 3, 8
PADDINGS = {"none": slice(0), "left": slice(6), "holes": slice(17, 22)}
# Only a first layer chooses keys, and each token goes to every expert, since rounding could change either choice.
ONE_LAYER = SMALL | {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 16, "moe_intermediate_size": 32}
ONE_LAYER |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"), 2)
ONE_LAYER |= {"n_group": 1, "topk_group": 1, "shared_expert_intermediate_size": 32, "sliding_window": 12}
ONE_LAYER |= {"index_topk": TOP, "index_n_heads": 2, "index_head_dim": 16}
MLA = ONE_LAYER | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32}
MLA |= {"qk_rope_head_dim": 8, "head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
SHARED_LISTS = MLA | {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]}
QWEN = ONE_LAYER | {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": TOP}
QWEN |= {"indexer_compress_ratio": 4, "layer_types": ["indexed_attention"], "hc_lowrank": 8}
# transformers has renamed this kind of layer.
BLOCKS = "indexed_attention" if hasattr(transformers.masking_utils, "create_compression_mask") else "minimax_m3_sparse"
BY_LISTS = {
    "axk2": MLA,
    "deepseek_v32": MLA,
    "dots3_note_text": MLA | {"layer_types": ["indexed_attention"]},
    "glm5_next_text": MLA
    | {"qk_rope_head_dim": 0, "head_dim": 0, "index_kpool": 4, "layer_types": ["indexed_attention"]},
    "glm_moe_dsa": SHARED_LISTS,
    "hy_v4": SHARED_LISTS,
    "hy_v4_vl_text": SHARED_LISTS | {"qk_rope_head_dim": 64, "head_dim": 64, "index_head_dim": 64},
    "minimax_m3_vl_text": ONE_LAYER | {"index_block_size": 4, "index_topk_blocks": 2, "layer_types": [BLOCKS]},
    "mistral_large4_text": SHARED_LISTS,
    "qwen4_exp_text": QWEN,
    "qwen4_moe_text": QWEN,
    "qwen4_text": QWEN,
}
COMPRESSED = {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8}
BY_MASK = {
    "deepseek_v4": ONE_LAYER
    | {"num_hidden_layers": 2, "layer_types": list(COMPRESSED), "compress_rates": COMPRESSED, "num_key_value_heads": 1}
    | {"q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16, "mlp_layer_types": ["moe"] * 2},
    "kolibri1_1": ONE_LAYER
    | {"layer_types": ["indexed_attention"], "index_layers": [0], "index_pool_size": 16, "index_compression": 4}
    | {"index_num_heads": 2, "index_num_local_tokens": 2, "index_num_sink_tokens": 1},
}

pytestmark = [
    pytest.mark.usefixtures("no_gradients"),
    pytest.mark.skipif(BLOCKS != "indexed_attention", reason="older releases lack most of these models"),
]


def settings_of(kind):
    """Those that this family has."""
    names = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[kind])}
    return {name: value for name, value in (BY_LISTS | BY_MASK)[kind].items() if name in names}


def batch(backend, padding):
    mask = torch.ones(2, LENGTH + STEPS, dtype=torch.int64, device=backend.device)
    mask[1, PADDINGS[padding]] = 0
    return backend.random().integers(3, VOCABULARY, *mask.shape).long(), mask


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", BY_LISTS | BY_MASK)
def test_prefill_and_cached_steps(backend, dtype, calls, kind, padding):
    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        spans = [(0, LENGTH), *((start, start + 1) for start in range(LENGTH, LENGTH + STEPS))]
        steps = [model(input_ids=tokens[:, a:b], attention_mask=mask[:, :b], cache=cache) for a, b in spans]
        states = torch.cat([each.last_hidden_state for each in steps], 1)
        return states if dtype == FP32 else states[mask.bool()]  # At padding, FP16's lowest value swamps no score.

    (tokens, mask), settings = batch(backend, padding), settings_of(kind)
    assert_as_eager(backend, dtype, kind, settings, run, auto=transformers.AutoModel)
    assert len(calls) == (1 + STEPS) * settings["num_hidden_layers"]
    if kind in BY_LISTS:
        assert_no_mask(calls)
        assert all(TOP // 2 < (call["key_lists"].indices >= 0).sum(-1).max() < TOP + 4 for call in calls)
    else:
        assert all(call["key_lists"] is None and call["bias"] is not None for call in calls)


@pytest.mark.parametrize("padding", ["left", "holes"])
@pytest.mark.parametrize("kind", ["deepseek_v32", "minimax_m3_vl_text", "qwen4_text"])
def test_generation_from_a_static_cache(backend, dtype, calls, kind, padding):
    def run(model):
        forced = {"prefix_allowed_tokens_fn": lambda row, so_far: [3 + len(so_far)], "max_new_tokens": STEPS}
        how = {"cache_implementation": "static", "disable_compile": True, "return_dict_in_generate": True}
        steps = model.generate(tokens, attention_mask=mask, output_logits=True, **forced, **how)
        return torch.stack(steps.logits).to(model.dtype)

    tokens, mask = batch(backend, padding)
    assert_as_eager(backend, dtype, kind, settings_of(kind), run)
    assert_no_mask(calls)
    assert all(call["key_lists"] is not None for call in calls)


def test_a_packed_batch(cpu_backend, calls):
    tokens, offsets = batch(cpu_backend, "none")[0][:1], torch.tensor([0, 13, LENGTH + STEPS], dtype=torch.int32)
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "use_cache": False}
    settings = settings_of("deepseek_v32")
    assert_as_eager(cpu_backend, FP32, "deepseek_v32", settings, lambda model: model(tokens, **packing).logits)
    assert [call["key_lists"] is not None for call in calls] == [True]


@pytest.mark.parametrize("kind", ["deepseek_v32", "minimax_m3_vl_text"])
def test_it_compiles_to_one_graph(cpu_backend, calls, kind):
    torch.compiler.reset()
    settings = settings_of(kind) | {"mlp_layer_types": ["dense"]}
    model, (tokens, mask) = build(cpu_backend, kind, settings, "heedful"), batch(cpu_backend, "left")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    ours, expected = (each(tokens, attention_mask=mask, use_cache=False).logits for each in (compiled, model))
    assert_as_close_as_the_default(ours, expected, expected)
    assert [call["key_lists"] is not None for call in calls] == [True, True]


@pytest.mark.parametrize("kind", ["deepseek_v32", "minimax_m3_vl_text"])
def test_training_goes_to_pytorch_with_the_same_keys(cpu_backend, calls, kind):
    tokens, mask = batch(cpu_backend, "left")
    with torch.enable_grad(), goes_to_pytorch(calls, "gradients"):
        ours, expected = (
            build(cpu_backend, kind, settings_of(kind), attention).train()(tokens, attention_mask=mask).logits
            for attention in ("heedful", "eager")
        )
    assert_as_close_as_the_default(ours, expected, expected)


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_that_the_lists_did_not_make_applies_too(backend, calls, additive):
    random = backend.random()
    q, k, v = (random.normal(1, length, 2, 16, dtype=backend.half) for length in (5, 9, 9))
    indices = random.normal(1, 5, 9, dtype=FP32).topk(4).indices
    listed = torch.zeros(1, 5, 9, dtype=torch.bool, device=backend.device).scatter(-1, indices, True)[:, None]
    mask = random.normal(1, 1, 5, 9, dtype=q.dtype) if additive else torch.ones_like(listed).tril(5)
    heads_first = (each.transpose(1, 2) for each in (q, k, v))
    out, _ = integration.attention_forward(torch.nn.Module().eval(), *heads_first, mask, indices=indices)
    assert_attends(out, None, q, k, v, **{"mask": listed, "bias": mask} if additive else {"mask": listed & mask})
    assert [call["key_lists"] is None for call in calls] == [additive]


def test_blocks_need_a_mask():
    x, blocks = torch.zeros(1, 2, 3, 8), torch.zeros(1, 2, 3, 1, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"^block_indices: "):
        integration.attention_forward(torch.nn.Module(), x, x, x, None, block_indices=blocks)


def test_continuous_batching_is_refused(cpu_backend):
    model = build(cpu_backend, "deepseek_v32", settings_of("deepseek_v32"), "heedful")
    with pytest.raises(ValueError, match="layer 0 is sparse"):
        model.generate_batch([[3, 4]], transformers.GenerationConfig(max_new_tokens=1, eos_token_id=2))
