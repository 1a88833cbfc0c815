"""A real vLLM engine against transformers. On a GPU it runs in BF16, under CUDA graphs."""

import importlib.metadata

import engine
import image_models
import models
import pytest
import torch
import transformers

# transformers in BF16 errs by 0.04 on these models. A window that is one key too long errs by 0.17 or more.
TOLERANCE = 0.1 if engine.ON_GPU else 2e-3
FP8_TOLERANCE = 0.35
IS_OLDEST = importlib.metadata.version("vllm").startswith("0.26.")


def graphs(mode):
    compilation = {"mode": 0, "cudagraph_mode": mode, "cudagraph_capture_sizes": [2, 4, 32, 64], "custom_ops": ["none"]}
    return {"dtype": "bfloat16", "compilation_config": compilation} if engine.ON_GPU else {}


def save(name, parent, **changes):
    folder = parent / name.replace("-", "_")
    model = models.save_tiny(name, folder, **changes)
    if name == "gpt-oss":
        for layer in model.model.layers:
            layer.mlp.experts.down_proj.data.zero_()
            layer.mlp.experts.down_proj_bias.data.zero_()
        weights = {key: weight for key, weight in model.state_dict().items() if ".mlp." not in key}
        model.save_pretrained(folder, state_dict=weights)
    return model, folder


def chunks_and_a_prefix_hit(longest):
    short, long, middle = models.random_prompts(5, longest, 33)
    return [[short, long, middle], [long[:70] + short]]


def worst_error(model, rounds, report):
    errors = []
    for prompt, result in zip((each for prompts in rounds for each in prompts), report["results"], strict=True):
        errors.append(error_of(result, models.log_probabilities(model, prompt, result["tokens"])))
    return max(errors)


def error_of(result, expected):
    chosen = expected.gather(1, torch.tensor(result["tokens"])[:, None])[:, 0]
    return (chosen - torch.tensor(result["log_probabilities"])).abs().max().item()


@pytest.mark.skipif(engine.ON_GPU, reason="BF16 does not keep FP32's greedy tokens")
def test_smollm_gives_the_greedy_tokens_with_chunks_prefix_hits_and_drafts():
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOLLM)
    story = "The red fox ran over the green hill, and the grey dog ran over the green hill. " * 3
    texts = [["Paris is the capital of", story + "The red fox ran"], [story + "Then the grey dog"]]
    rounds = [tokenizer(prompts).input_ids for prompts in texts]
    drafts = {} if IS_OLDEST else {"speculative_config": {"method": "ngram", "num_speculative_tokens": engine.DRAFTS}}
    report = engine.run(models.SMOLLM, rounds, 8, max_num_batched_tokens=32, **drafts)

    model = transformers.AutoModelForCausalLM.from_pretrained(
        models.SMOLLM, dtype="float32", attn_implementation="eager"
    )
    for prompt, result in zip(rounds[0] + rounds[1], report["results"], strict=True):
        assert models.log_probabilities(model, prompt, result["tokens"]).argmax(-1).tolist() == result["tokens"]
    assert report["results"][-1]["cached"] == 48
    assert report["accepted_drafts"] > 0 or IS_OLDEST
    seen = report["seen"]
    assert seen["mixed"] > 0 and seen["extends"] > 0
    assert seen["attention"] == seen["plan"] * model.config.num_hidden_layers


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("name", ["llama", "gemma", "gpt-oss", "bloom"])
def test_decoders(name, cache, tmp_path):
    model, folder = save(name, tmp_path)
    rounds = chunks_and_a_prefix_hit(100)
    options = {"max_num_batched_tokens": 64, "kv_cache_dtype": cache}
    report = engine.run(
        folder, rounds, 6, **options | graphs("FULL") | ({"dtype": "bfloat16"} if cache == "fp8" else {})
    )
    error = worst_error(model, rounds, report)
    print(f"{name}, {cache} cache: worst error {error:.4f}")
    assert error < (FP8_TOLERANCE if cache == "fp8" else TOLERANCE)
    # Every step of this size replays a graph, the mixed ones too.
    assert report["captured"] > 0 and not report["seen"] if engine.ON_GPU else report["seen"]["mixed"] > 0


@pytest.mark.skipif(not engine.ON_GPU, reason="needs a GPU")
def test_with_torch_compile_and_piecewise_graphs_as_by_default(tmp_path):
    model, folder = save("llama", tmp_path)
    rounds = chunks_and_a_prefix_hit(100)
    report = engine.run(folder, rounds, 6, max_num_batched_tokens=64, dtype="bfloat16")
    assert worst_error(model, rounds, report) < TOLERANCE
    assert report["captured"] > 0 and report["seen"]["mixed"] > 0


@pytest.mark.parametrize("name", ["llama", "deepseek"] if engine.ON_GPU else ["llama"])
def test_batch_invariance_reaches_every_call(name, tmp_path):
    model, folder = save(name, tmp_path)
    rounds = chunks_and_a_prefix_hit(200)
    report = engine.run(folder, rounds, 2, {"VLLM_BATCH_INVARIANT": "1"}, **graphs("NONE"))
    assert worst_error(model, rounds, report) < TOLERANCE
    seen = report["seen"]
    assert 0 < seen["batch invariant"] == sum(seen.get(call, 0) for call in engine.WATCHED)


@pytest.mark.parametrize("cache", ["auto", "fp8"] if engine.ON_GPU else ["auto"])
def test_mla(cache, tmp_path):
    if IS_OLDEST and not engine.ON_GPU:
        pytest.skip("vLLM 0.26 has no prefill for MLA on a CPU")
    model, folder = save("deepseek", tmp_path)
    rounds = chunks_and_a_prefix_hit(450)
    options = {"max_num_batched_tokens": 220, "kv_cache_dtype": cache}
    report = engine.run(folder, rounds, 6, **options | graphs("FULL_DECODE_ONLY"))
    error = worst_error(model, rounds, report)
    print(f"deepseek, {cache} cache: worst error {error:.4f}")
    assert error < (FP8_TOLERANCE if cache == "fp8" else TOLERANCE)
    seen = report["seen"]
    assert seen["extends"] > 0 and seen["without causality"] > 0
    assert seen["mla_decode"] == seen["plan_mla"] * model.config.num_hidden_layers
    assert report["captured"] > 0 or not engine.ON_GPU


@pytest.mark.skipif(IS_OLDEST, reason="refused on vLLM 0.26")
@pytest.mark.skipif(engine.ON_GPU, reason="vLLM's FP8 indexer chooses other keys than transformers'")
@pytest.mark.parametrize("cache", ["auto", "fp8_ds_mla"])
def test_sparse_mla(cache, tmp_path):
    model, folder = save("deepseek-sparse", tmp_path)
    rounds = chunks_and_a_prefix_hit(100)
    report = engine.run(folder, rounds, 6, max_num_batched_tokens=64, kv_cache_dtype=cache, block_size=64)
    error = worst_error(model, rounds, report)
    print(f"sparse deepseek, {cache} cache: worst error {error:.4f}")
    assert error < (TOLERANCE if cache == "auto" else FP8_TOLERANCE)
    assert report["results"][-1]["cached"] == 64
    seen = report["seen"]
    assert seen["key_lists"] == seen["mla_decode"] > 0 and "attention" not in seen
    assert seen.get("cache_format", 0) == (0 if cache == "auto" else seen["mla_decode"])


@pytest.mark.skipif(IS_OLDEST, reason="refused on vLLM 0.26")
@pytest.mark.parametrize(
    ("name", "text", "layers_with_last_key", "layers_with_first_key"),
    [
        ("gemma3", {"sliding_window": 40}, 4, 0),
        # Without this setting, vLLM treats an image that is longer than the window as text.
        ("gemma3", {"sliding_window": 12, "mm_prefix_clamp_sliding_window": True}, 4, 2),
        ("gemma4", {"sliding_window": 12}, 2, 0),
    ],
    ids=["gemma3", "gemma3 with long images", "gemma4"],
)
def test_image_tokens(name, text, layers_with_last_key, layers_with_first_key, tmp_path, monkeypatch):
    model, processor = image_models.save(name, tmp_path, **text)
    if layers_with_first_key:
        image_models.exempt_images_from_the_window(monkeypatch)
    pictures = torch.randint(256, (3, 24, 24, 3)).tolist()
    plain, long, short = (
        [max(each, image_models.FIRST_WORD) for each in row] for row in models.random_prompts(9, 255, 2)
    )
    image = [image_models.BOI if name == "gemma3" else image_models.IMAGE]
    two_images = {"tokens": long + image + short + image + short, "images": pictures[:2]}
    # The first step has only text. The second has a decode, and every image, with a context and without.
    rounds = [[plain, two_images, {"tokens": short + image + short, "images": pictures[2:]}]]
    options = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 2, "video": 0, "audio": 0}}
    options |= {"max_num_batched_tokens": 256, "disable_chunked_mm_input": True, "skip_mm_profiling": True}
    report = engine.run(tmp_path, rounds, 4, **options | graphs("FULL_DECODE_ONLY"))

    errors = []
    for images, result in zip([[], pictures[:2], pictures[2:]], report["results"], strict=True):
        expected = image_models.log_probabilities(model, processor, result["prompt"], images, result["tokens"])
        errors.append(error_of(result, expected))
    print(f"{name}, {text}: worst error {max(errors):.4f}")
    assert max(errors) < TOLERANCE
    assert report["seen"]["last_key"] == layers_with_last_key
    assert report["seen"].get("first_key", 0) == layers_with_first_key


@pytest.mark.skipif(engine.ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.skipif(IS_OLDEST and not engine.ON_GPU, reason="vLLM 0.26 has no context parallelism on a CPU")
@pytest.mark.parametrize(("name", "changes"), [("llama", {"num_key_value_heads": 1}), ("deepseek", {})])
def test_context_parallelism(name, changes, tmp_path):
    model, folder = save(name, tmp_path, **changes)
    rounds = chunks_and_a_prefix_hit(100)
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    report = engine.run(folder, rounds, 4, max_num_batched_tokens=64, **ranks | graphs("FULL_DECODE_ONLY"))
    assert worst_error(model, rounds, report) < TOLERANCE


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype"),
        pytest.param(
            {"kv_cache_dtype": "float16"},
            "float16",
            marks=pytest.mark.skipif(not IS_OLDEST, reason="later releases refuse this themselves"),
        ),
        ({"hf_overrides": {"head_dim": 640}}, "640"),
    ],
)
def test_what_is_unsupported_is_refused_at_start_up(arguments, cause, tmp_path):
    _, folder = save("llama", tmp_path)
    with pytest.raises(RuntimeError, match=f"(Value|Type)Error: .*{cause}"):
        engine.run(folder, [], **arguments | graphs("NONE"))


@pytest.mark.skipif(IS_OLDEST and not engine.ON_GPU, reason="vLLM 0.26 runs no encoder on the runner that a CPU needs")
def test_an_encoder(tmp_path):
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = transformers.BertConfig(vocab_size=models.VOCABULARY, initializer_range=0.2, **shape)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    words = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])}
    words |= {str(index): index for index in range(len(words), models.VOCABULARY)}
    transformers.BertTokenizer(vocab=words).save_pretrained(tmp_path)
    prompts = models.random_prompts(5, 100, 33)
    report = engine.run(tmp_path, [prompts], runner="pooling", skip_tokenizer_init=False, **graphs("NONE"))
    for prompt, embedding in zip(prompts, report["results"], strict=True):
        first = model(torch.tensor([prompt])).last_hidden_state[0, 0]
        assert (first / first.norm() - torch.tensor(embedding)).norm() < TOLERANCE
    assert report["seen"]["without causality"] > 0


@pytest.mark.skipif(IS_OLDEST and not engine.ON_GPU, reason="vLLM 0.26 runs no encoder on the runner that a CPU needs")
@torch.no_grad()
def test_whisper_with_cross_attention():
    name = "openai/whisper-tiny"
    processor = transformers.AutoProcessor.from_pretrained(name)
    start = processor.tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>"])
    sounds = [torch.arange(16_000).mul(pitch).sin() for pitch in (0.05, 0.3)]
    prompts = [{"tokens": start[:count], "sound": sound.tolist()} for count, sound in zip((3, 2), sounds, strict=True)]
    report = engine.run(name, [prompts], 3, skip_tokenizer_init=False, max_model_len=448, **graphs("NONE"))

    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype="float32", attn_implementation="eager")
    for prompt, result in zip(prompts, report["results"], strict=True):
        features = processor(prompt["sound"], sampling_rate=16_000, return_tensors="pt").input_features
        logits = model(features, decoder_input_ids=torch.tensor([prompt["tokens"] + result["tokens"]])).logits
        assert error_of(result, logits[0, -4:-1].log_softmax(-1)) < TOLERANCE
    assert report["seen"]["attention"] % (2 * model.config.decoder_layers) == 0 < report["seen"]["attention"]
