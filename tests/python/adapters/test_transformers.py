"""Small models with random weights give the logits of "eager" attention."""

import pytest
import torch

import heedful
from expectations import assert_as_close_as_the_default, assert_attends, goes_to_pytorch
from harness import FP32
from tiny_transformers import (
    DECODERS,
    GROUPED,
    SMALL,
    VOCABULARY,
    assert_as_eager,
    assert_no_mask,
    build,
    integration,
    transformers,
)

LENGTH, NEW_TOKENS = 21, 4
CHUNKED = GROUPED | {"attention_chunk_size": 8, "intermediate_size_mlp": 64, "moe_layers": []}
T5 = {"vocab_size": VOCABULARY, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 1, "dropout_rate": 0.0}
MODELS = DECODERS | {"t5": T5, "llama4_text": CHUNKED, "splinter": SMALL | {"attention_probs_dropout_prob": 0.0}}
PADDINGS = {
    "none": [slice(0), slice(0)],
    "left": [slice(0), slice(6)],
    "right": [slice(17, None), slice(9, None)],
    "holes": [slice(2), slice(5, 9)],
}

pytestmark = pytest.mark.usefixtures("no_gradients")


def batch(backend, padding):
    mask = torch.ones(2, LENGTH, dtype=torch.int64, device=backend.device)
    for row, pads in zip(mask, PADDINGS[padding], strict=True):
        row[pads] = 0
    return {"input_ids": backend.random().integers(3, VOCABULARY, 2, LENGTH).long(), "attention_mask": mask}


def generate(model, inputs, **settings):
    """The logits of each step, on tokens that do not depend on them."""
    steps = model.generate(
        **inputs,
        max_new_tokens=NEW_TOKENS,
        prefix_allowed_tokens_fn=lambda row, tokens: [3 + row + len(tokens)],
        return_dict_in_generate=True,
        output_logits=True,
        **settings,
    )
    return torch.stack(steps.logits).to(model.dtype)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", DECODERS)
def test_prefill(backend, dtype, calls, kind, padding):
    inputs = batch(backend, padding)
    real = inputs["attention_mask"].bool()
    assert_as_eager(backend, dtype, kind, DECODERS[kind], lambda model: model(**inputs).logits[real])
    if padding == "holes":
        assert {call["mask"].shape for call in calls} == {(2, 1, 1, LENGTH)}
    else:
        assert_no_mask(calls)


@pytest.mark.filterwarnings("ignore:heedful does not support")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("padding", ["left", "right", "holes"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "llama4_text"])
def test_states_at_padding_match_too(backend, kind, padding, training):
    """Diffusion pipelines use them, though some see no key."""
    inputs, dtype = batch(backend, padding), backend.sized(cpu=FP32, gpu=backend.half)
    with torch.set_grad_enabled(training):
        assert_as_eager(backend, dtype, kind, MODELS[kind], lambda model: model.train(training)(**inputs)[0].detach())


@pytest.mark.parametrize(("kind", "padding"), [("llama", "none"), ("gemma2", "none"), ("gpt_oss", "left")])
def test_usual_calls_take_the_direct_path_and_give_the_same_bits(backend, monkeypatch, kind, padding):
    model, inputs = build(backend, kind, DECODERS[kind], "heedful", backend.half), batch(backend, padding)
    with monkeypatch.context() as patch:
        patch.delattr(integration._attention, "_batched")
        direct = generate(model, inputs)
    monkeypatch.setattr(integration._direct, "attempt", lambda *_: None)
    assert torch.equal(direct, generate(model, inputs))


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_sequence_that_is_all_padding(cpu_backend, kind):
    inputs = batch(cpu_backend, "right")
    inputs["attention_mask"][1] = 0
    assert_as_eager(cpu_backend, FP32, kind, SMALL, lambda model: model(**inputs)[0], auto=transformers.AutoModel)


def test_padding_that_reaches_real_tokens(cpu_backend):
    """RecurrentGemma's convolutions carry it there."""
    settings = SMALL | {"lru_width": 64, "block_types": ["attention", "recurrent"], "num_key_value_heads": 1}
    inputs = batch(cpu_backend, "left") | {"use_cache": False}
    real = inputs["attention_mask"].bool()
    assert_as_eager(cpu_backend, FP32, "recurrent_gemma", settings, lambda model: model(**inputs).logits[real])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_decoding_a_left_padded_batch(backend, calls, kind, cache):
    inputs, settings = batch(backend, "left"), {"cache_implementation": cache, "disable_compile": True}
    dtype = backend.sized(cpu=FP32, gpu=backend.half)
    assert_as_eager(backend, dtype, kind, DECODERS[kind], lambda model: generate(model, inputs, **settings))
    assert len(calls) == 2 * NEW_TOKENS
    assert_no_mask(calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "right"])
def test_decoding_other_batches_after_a_prefill_in_chunks(cpu_backend, cache, padding):
    inputs, settings = batch(cpu_backend, padding), {"cache_implementation": cache, "prefill_chunk_size": 12}
    wide_window = DECODERS["gemma2"] | {"sliding_window": 14}
    assert_as_eager(cpu_backend, FP32, "gemma2", wide_window, lambda model: generate(model, inputs, **settings))


def test_a_static_cache_compiles_to_one_graph(backend):
    dtype, inputs = backend.sized(cpu=FP32, gpu=backend.half), batch(backend, "left")
    model = build(backend, "llama", GROUPED | {"num_hidden_layers": 1}, "heedful", dtype)
    expected = generate(model, inputs, cache_implementation="static", disable_compile=True)
    graphs = []

    def keep(graph, _):
        graphs.append(graph.code)
        return graph

    how = transformers.CompileConfig(fullgraph=True, backend=keep, mode=None)
    how._compile_all_devices = True
    torch.compiler.reset()
    assert torch.equal(generate(model, inputs, cache_implementation="static", compile_config=how), expected)
    assert ["torch.ops.heedful.attention" in code for code in graphs] == [True]


def test_a_padded_prefill_compiles_to_one_graph(cpu_backend):
    inputs = batch(cpu_backend, "left") | {"use_cache": False}
    model = build(cpu_backend, "gemma2", DECODERS["gemma2"], "heedful")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits)


def test_masks_that_rules_cannot_say(cpu_backend):
    tokens = batch(cpu_backend, "none")["input_ids"]
    own = {"attention_mask": cpu_backend.random().normal(2, 1, LENGTH, LENGTH)}
    assert_as_eager(cpu_backend, FP32, "llama", GROUPED, lambda model: model(tokens, **own).logits)
    assert_as_eager(cpu_backend, FP32, "llama4_text", CHUNKED, lambda model: model(tokens).logits)


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("bert", SMALL), ("modernbert", SMALL | {"local_attention": 8, "cls_token_id": 3, "sep_token_id": 4})],
    ids=["bert", "modernbert"],
)
def test_encoders(cpu_backend, calls, kind, settings, padding):
    inputs = batch(cpu_backend, padding)
    real = inputs["attention_mask"].bool()
    assert_as_eager(
        cpu_backend, FP32, kind, settings, lambda model: model(**inputs)[0][real], auto=transformers.AutoModel
    )
    assert_no_mask(calls)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("t5", {"d_kv": 16, "d_ff": 64, "num_layers": 1, "decoder_start_token_id": 1}),
        ("bart", {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}),
    ],
    ids=["t5", "bart"],
)
def test_cross_attention_and_position_bias(cpu_backend, calls, kind, settings):
    inputs, settings = batch(cpu_backend, "right"), settings | {"vocab_size": VOCABULARY, "d_model": 64}
    auto = transformers.AutoModelForSeq2SeqLM
    how = {"forced_eos_token_id": None}
    assert_as_eager(cpu_backend, FP32, kind, settings, lambda model: generate(model, inputs, **how), auto=auto)
    assert len(calls) == 1 + 2 * NEW_TOKENS


SEQ2SEQ = {"vocab_size": VOCABULARY, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.12}
SEQ2SEQ |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EAGER_ONLY = {
    "splinter": SMALL,  # its layers do not say that they are not causal
    "bigbird_pegasus": SEQ2SEQ | {"attention_type": "original_full"},  # its decoder's say so wrongly
    "nllb-moe": SEQ2SEQ | {"num_experts": 2},
    "deepseek_v4": SMALL | EXPERTS | {"head_dim": 16, "q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2},
}


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("kind", EAGER_ONLY)
def test_models_that_know_only_the_mask_of_eager(cpu_backend, calls, kind, padding):
    inputs, settings = batch(cpu_backend, padding), EAGER_ONLY[kind]
    real = inputs["attention_mask"].bool()
    if "decoder_layers" in settings:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    assert_as_eager(
        cpu_backend, FP32, kind, settings, lambda model: model(**inputs)[0][real], auto=transformers.AutoModel
    )
    assert calls


def test_cross_attention_with_no_mask_sees_every_key(backend, calls):
    """Mllama's layer does not say that it is not causal."""
    dtype, inputs = backend.sized(cpu=FP32, gpu=backend.half), batch(backend, "none")
    settings = {"text_config": GROUPED | {"cross_attention_layers": [1], "head_dim": 16}}

    def run(model):
        model.model.layers[1].cross_attn_attn_gate.fill_(1)  # it starts closed
        states = backend.random().normal(2, 30, 64, dtype=model.dtype)
        return model(**inputs, cross_attention_states=states).logits.to(model.dtype)  # Mllama widens them

    assert_as_eager(backend, dtype, "mllama", settings, run)
    assert [call.get("causal", False) for call in calls] == [True, False]


@pytest.mark.parametrize("stated_by", ["nobody", "layer", "call"])
def test_only_the_mask_makes_a_layer_causal(cpu_backend, stated_by):
    layer, (q, k, v) = torch.nn.Module(), cpu_backend.random().normal(3, 2, LENGTH, 2, 16)
    if stated_by == "layer":
        layer.is_causal = True
    hints = {"is_causal": True} if stated_by == "call" else {}
    out, _ = integration.attention_forward(layer, *(x.transpose(1, 2) for x in (q, k, v)), None, **hints)
    assert_attends(out, None, q, k, v)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("bert-generation", SMALL | {"is_decoder": True}), ("llama4_text", CHUNKED | {"attention_chunk_size": 32})],
    ids=["without-flash-attention", "in-one-chunk"],
)
def test_a_causal_mask_that_sdpa_would_leave_out(cpu_backend, kind, settings):
    inputs = batch(cpu_backend, "none")
    assert_as_eager(cpu_backend, FP32, kind, settings, lambda model: model(**inputs).logits)


def test_a_tower_that_knows_only_one_kind_of_mask(cpu_backend):
    """It reads the other the wrong way round. Which depends on transformers' version: it is that of its default."""
    settings = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    sound, real = cpu_backend.random().normal(1, 60, 128), torch.ones(1, 60, dtype=torch.bool)
    settings, how = settings | {"initializer_range": 0.2}, {"auto": transformers.AutoModel, "reference": None}
    assert_as_eager(cpu_backend, FP32, "gemma4_audio", settings, lambda model: model(sound, real)[0], **how)


SHARED_KV = GROUPED | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 14, "global_head_dim": 64}
SHARED_KV |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 0}


@pytest.mark.parametrize(
    ("kind", "settings", "cache", "padding"),
    [
        ("gemma4_text", SHARED_KV, "dynamic", "left"),
        ("gemma4_text", SHARED_KV, "dynamic", "right"),
        ("gemma4_text", SHARED_KV, "static", "left"),
        ("falcon", SMALL | {"alibi": True}, "dynamic", "left"),
        ("bert-generation", SMALL | {"is_decoder": True}, "static", "left"),
    ],
    ids=["gemma4-left", "gemma4-right", "gemma4-static", "falcon-alibi", "bert-generation"],
)
def test_models_that_read_their_mask(cpu_backend, calls, kind, settings, cache, padding):
    if kind == "falcon" and not hasattr(transformers.models.falcon.modeling_falcon, "ALL_ATTENTION_FUNCTIONS"):
        pytest.skip("this version's Falcon takes no registered attention")
    inputs, how = batch(cpu_backend, padding), {"cache_implementation": cache, "disable_compile": True}
    assert_as_eager(cpu_backend, FP32, kind, settings, lambda model: generate(model, inputs, **how))
    if (kind, padding) == ("gemma4_text", "left"):
        assert_no_mask(calls)


def masks(backend, kind, padding, pattern="causal", len_q=LENGTH, spare_slots=0):
    """heedful's mask, and the tensor that it stands for."""
    utils = transformers.masking_utils
    request = {
        "causal": {},
        "window": {"mask_function": utils.sliding_window_causal_mask_function(5), "local_size": 5},
        "band": {"mask_function": utils.sliding_window_bidirectional_mask_function(5), "local_size": 5},
    }[pattern]
    request |= {"batch_size": 2, "q_length": len_q, "kv_length": LENGTH + spare_slots, "q_offset": LENGTH - len_q}
    request |= {"attention_mask": batch(backend, padding)["attention_mask"].bool(), "device": backend.device}
    config = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[kind]].config_class()
    skips = {"allow_is_causal_skip": pattern != "band", "allow_is_bidirectional_skip": pattern == "band"}
    dense = utils.sdpa_mask if kind == "llama" else utils.eager_mask
    return integration.make_mask(config=config, **request, **skips), dense(**request, allow_is_causal_skip=False)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    "case", [("llama", "causal", LENGTH, 4), ("llama", "window", 3, 4), ("llama", "band"), ("gpt_oss", "causal", 1)]
)
def test_rules_turn_into_the_mask_that_they_stand_for(cpu_backend, padding, case):
    mask, expected = masks(cpu_backend, case[0], padding, *case[1:])
    assert not isinstance(mask, torch.Tensor)
    assert (mask.shape, mask.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(mask.to("cpu")[:, :, -2:, :], expected[:, :, -2:, :])
    assert torch.equal(mask, expected)


def read_by_functions(mask):
    return torch.where(mask[:, :, -2:, :], 0.0, -1.0), 1.0 - mask.float(), torch.cat([mask, mask[..., :3]], -1)


def invert(mask):
    return ~mask


def dynamo_inverts_objects():
    class Plain:
        def __invert__(self):
            return torch.ones(1)

    try:
        torch.compile(invert, fullgraph=True, backend="eager")(Plain())
    except torch._dynamo.exc.Unsupported:
        return False
    return True


@pytest.mark.parametrize("read", [read_by_functions, invert])
def test_reading_a_mask_compiles(cpu_backend, read):
    whole = read is not invert or dynamo_inverts_objects()
    mask, expected = masks(cpu_backend, "llama", "left")
    torch.testing.assert_close(torch.compile(read, fullgraph=whole, backend="eager")(mask), read(expected))


@pytest.mark.parametrize("padding", ["left", "right"])
def test_padded_keys_in_any_layout(backend, padding):
    random, (mask, dense) = backend.random(), masks(backend, "llama", padding)
    q, v = random.normal(2, 2, 2, LENGTH, 20, dtype=backend.half)  # on a GPU, such rows are misaligned
    k = random.normal(2, 2, 20, LENGTH, dtype=backend.half).mT
    with pytest.warns(UserWarning, match="heedful copied"):
        out, _ = integration.attention_forward(torch.nn.Module(), q, k, v, mask)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    empty = ~dense.any(-1).mT[..., None]  # such rows take the mean of the values, as in "eager"
    assert_attends(out.masked_fill(empty, 0), None, q, k, v, mask=dense.expand(-1, 2, -1, -1))


@pytest.mark.filterwarnings("error:heedful")
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_with_gradients_left_on_only_the_backward_pass_raises(backend, calls, kind):
    inputs = batch(backend, "left")
    model = build(backend, kind, DECODERS[kind], "heedful", backend.half)
    expected = model(**inputs).logits
    with torch.enable_grad():
        result = model(**inputs, labels=inputs["input_ids"])
    assert torch.equal(result.logits, expected)
    assert len(calls) == 4
    with pytest.raises(RuntimeError, match="heedful computes no gradients"):
        result.loss.backward()


def states(model, inputs):
    target = {"decoder_input_ids": inputs["input_ids"]} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)
    return model(**inputs, **target)[0][inputs["attention_mask"].bool()]


def states_and_gradients(backend, inputs, model):
    with torch.enable_grad():
        result = states(model.train(), inputs)
        result.backward(backend.random().normal(*result.shape, dtype=result.dtype))
    return result.detach(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_trains_as_eager(backend, kind, settings, inputs, prepare=lambda model: None):
    results = []
    for attention in ("heedful", "eager"):
        model = build(backend, kind, settings, attention, auto=transformers.AutoModel)
        prepare(model)
        results.append(states_and_gradients(backend, inputs, model))
    (ours, our_gradients), (exact, gradients) = results
    assert_as_close_as_the_default(ours, exact, exact)
    assert our_gradients.keys() == gradients.keys()
    ours, exact = (torch.cat([each.flatten() for each in named.values()]) for named in (our_gradients, gradients))
    assert_as_close_as_the_default(ours, exact, exact)


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("kind", MODELS)
def test_training_goes_to_pytorch(backend, calls, kind, padding):
    with goes_to_pytorch(calls, "training mode"):
        assert_trains_as_eager(backend, kind, MODELS[kind], batch(backend, padding))


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_training_in_half_precision_with_rows_that_see_no_key(backend, kind):
    def run(model):
        _, gradients = states_and_gradients(backend, batch(backend, "left"), model)
        return torch.cat([each.flatten() for each in gradients.values()])

    with pytest.warns(UserWarning, match="training mode"):
        assert_as_eager(backend, backend.half, kind, DECODERS[kind], run, auto=transformers.AutoModel)


def test_training_only_the_sinks(cpu_backend, calls):
    def freeze(model):
        for name, weight in model.named_parameters():
            weight.requires_grad_(name.endswith("sinks"))

    with goes_to_pytorch(calls, "training mode"):
        assert_trains_as_eager(cpu_backend, "gpt_oss", DECODERS["gpt_oss"], batch(cpu_backend, "left"), freeze)


@pytest.mark.parametrize("reentrant", [False, True])
def test_training_with_checkpoints(cpu_backend, reentrant):
    def checkpoint(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    with pytest.warns(UserWarning, match="training mode"):
        assert_trains_as_eager(cpu_backend, "gemma2", DECODERS["gemma2"], batch(cpu_backend, "left"), checkpoint)


def test_training_is_not_routed_back_to_heedful(cpu_backend, calls):
    with goes_to_pytorch(calls, "training mode"), heedful.route_sdpa():
        assert_trains_as_eager(cpu_backend, "llama", GROUPED, batch(cpu_backend, "none"))


def test_training_compiles_to_one_graph(cpu_backend, calls):
    def compile_ours(model):
        if model.config._attn_implementation == "heedful":
            model.compile(fullgraph=True, backend="eager")

    settings = GROUPED | {"num_hidden_layers": 1, "use_cache": False}
    with goes_to_pytorch(calls, "training mode"):
        assert_trains_as_eager(cpu_backend, "llama", settings, batch(cpu_backend, "left"), compile_ours)


@pytest.mark.filterwarnings("error:heedful")
def test_training_mode_with_no_gradients_stays_on_heedful(cpu_backend, calls):
    build(cpu_backend, "llama", GROUPED, "heedful").train()(**batch(cpu_backend, "none"))
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_dropout_goes_to_pytorch(cpu_backend, calls, kind):
    """On the CPU, SDPA draws the same random numbers as "eager"."""
    inputs, settings = batch(cpu_backend, "right"), DECODERS[kind] | {"attention_dropout": 0.5}
    with goes_to_pytorch(calls, "dropout"):
        assert_as_eager(cpu_backend, FP32, kind, settings, lambda model: states(model.train(), inputs))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_a_type_that_heedful_lacks_goes_to_pytorch(backend, calls, kind, cache):
    inputs, settings = batch(backend, "left"), {"cache_implementation": cache, "disable_compile": True}
    dtype, reason = backend.sized(cpu=(torch.float64, "float64"), gpu=(FP32, "FP32 on a GPU"))

    def run(model):
        return generate(model, inputs, **settings).float()

    with goes_to_pytorch(calls, reason):
        assert_as_eager(backend, dtype, kind, DECODERS[kind], run)


def test_refusals(cpu_backend):
    inputs = batch(cpu_backend, "none")
    model = build(cpu_backend, "llama", GROUPED, "heedful")
    with pytest.raises(ValueError, match=r"^output_attentions: "):
        model(**inputs, output_attentions=True)


def test_a_model_with_its_own_attention_is_refused(cpu_backend):
    with pytest.raises(ValueError, match="computes its own attention"):
        build(cpu_backend, "bloom", {"vocab_size": VOCABULARY}, "heedful")(**batch(cpu_backend, "left"))
