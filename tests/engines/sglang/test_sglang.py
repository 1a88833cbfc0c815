"""A real SGLang engine on the CPU against transformers."""

import itertools
import json

import engine
import models
import pytest
import torch
import transformers

TOLERANCE = 1e-4
# E4M3 keeps four bits of each key and value and E5M2 three, and the other layers then run in BF16.
FP8_TOLERANCE = 0.3
NGRAM = "--speculative-algorithm NGRAM --speculative-num-draft-tokens 4"
DETERMINISTIC = "--enable-deterministic-inference --disable-radix-cache --chunked-prefill-size -1"
SHORT, LONG, MIDDLE = models.random_prompts(5, 100, 33)
ROUNDS = [[SHORT, LONG, MIDDLE], [LONG[:70] + SHORT]]


def save_tiny(name, folder):
    model = models.save_tiny(name, folder)
    # SGLang reads these fields, which published checkpoints have and transformers' defaults lack.
    model.config.update({"gemma": {"hidden_act": "gelu_pytorch_tanh"}, "deepseek": {"moe_layer_freq": 1}}.get(name, {}))
    model.config.save_pretrained(folder)
    return model


def assert_greedy(model, rounds, results):
    for prompt, result in zip(itertools.chain(*rounds), results, strict=True):
        assert models.log_probabilities(model, prompt, result["tokens"]).argmax(-1).tolist() == result["tokens"]


def serve_tiny(name, folder, flags, rounds=ROUNDS, tolerance=TOLERANCE, **options):
    """Checks the log-probability of each generated token."""
    model = save_tiny(name, folder)
    results, seen = engine.run(folder, rounds, 6, flags, **options)
    errors = []
    for prompt, result in zip(itertools.chain(*rounds), results, strict=True):
        expected = models.log_probabilities(model, prompt, result["tokens"])[range(6), result["tokens"]]
        errors.append(expected - torch.tensor(result["log_probabilities"]))
    worst = torch.cat(errors).abs().max().item()
    print(f"{name} {flags}: worst error {worst:.1e}")
    assert worst < tolerance
    return results, seen


def test_smollm_gives_the_greedy_tokens_with_chunks_prefix_hits_and_drafts():
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOLLM)
    story = "The red fox ran over the green hill, and the grey dog ran over the green hill. " * 3
    texts = [["Paris is the capital of", story + "The red fox ran"], [story + "Then the grey dog"]]
    rounds = [tokenizer(prompts).input_ids for prompts in texts]
    results, seen = engine.run(models.SMOLLM, rounds, 8, f"--chunked-prefill-size 32 {NGRAM}", spawn=True)

    model = transformers.AutoModelForCausalLM.from_pretrained(
        models.SMOLLM, dtype="float32", attn_implementation="eager"
    )
    assert_greedy(model, rounds, results)
    assert results[-1]["cached_tokens"] > 48
    assert results[1]["spec_verify_ct"] < 7
    assert seen["extension"] and seen["branches"] and seen["padded replay"]
    assert seen["attention"] == seen["plan"] * model.config.num_hidden_layers


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize(("name", "layers_per_plan"), [("llama", 4), ("gemma", 2), ("gpt-oss", 2)])
def test_decoders(name, layers_per_plan, page_size, tmp_path):
    results, seen = serve_tiny(name, tmp_path, f"--chunked-prefill-size 64 --page-size {page_size}")
    assert results[-1]["cached_tokens"] > 0
    assert seen["extension"] and seen["replay"] and seen["padded replay"]
    assert seen["attention"] == seen["plan"] * layers_per_plan


@pytest.mark.parametrize("page_size", [1, 16])
def test_mla(page_size, tmp_path):
    # The second chunk of the long prompt is worth expanding, and the few tokens after the prefix hit are not.
    (long,) = models.random_prompts(400)
    rounds = [[SHORT, long, MIDDLE], [long[:70] + SHORT]]
    _, seen = serve_tiny("deepseek", tmp_path, f"--chunked-prefill-size 208 --page-size {page_size}", rounds)
    assert seen["extension"] and seen["expanded extension"] and seen["padded replay"]
    assert seen["mla_decode"] == seen["plan_mla"] * 4


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek"])
def test_mixed_batches_without_graphs(name, tmp_path):
    model = save_tiny(name, tmp_path)
    results, seen = engine.run(tmp_path, ROUNDS, 6, "--chunked-prefill-size 32 --enable-mixed-chunk", like_gpu=False)
    assert_greedy(model, ROUNDS, results)
    assert seen["mixed"]


def test_trees_of_drafts_on_larger_pages_without_graphs(tmp_path):
    flags = f"{NGRAM} --page-size 16 --speculative-ngram-max-bfs-breadth 1"
    _, seen = serve_tiny("llama", tmp_path, flags, like_gpu=False)
    assert seen["branches"]


@pytest.mark.parametrize(("name", "branches"), [("llama", 2), ("gemma", 1), ("deepseek", 1)])
def test_verifying_the_drafts_of_a_model_on_another_back_end(name, branches, tmp_path):
    # A model drafts for itself, except DeepSeek, for which SGLang would look for a prediction layer.
    drafter = "llama" if name == "deepseek" else name
    save_tiny(drafter, tmp_path / "drafter")
    flags = (
        f"--speculative-algorithm STANDALONE --speculative-draft-model-path {tmp_path / 'drafter'} "
        f"--speculative-num-steps 3 --speculative-eagle-topk {branches} --speculative-num-draft-tokens 4 "
        "--speculative-draft-attention-backend triton"
    )
    results, seen = serve_tiny(name, tmp_path, flags, [[SHORT, MIDDLE]])
    assert (results[0]["spec_verify_ct"] < 5) == (drafter == name)
    assert seen["padded replay"] and bool(seen["branches"]) == (branches > 1)


@pytest.mark.parametrize(("name", "kind"), [("llama", "e4m3"), ("gemma", "e5m2"), ("deepseek", "e4m3")])
def test_fp8_caches(name, kind, tmp_path):
    flags = f"--chunked-prefill-size 64 --dtype bfloat16 --kv-cache-dtype fp8_{kind}"
    if name == "llama":
        scales = {"dtype": "float8_e4m3fn", "scaling_factor": {0: {layer: 0.05 * (layer + 1) for layer in range(4)}}}
        (tmp_path / "scales").write_text(json.dumps({"model_type": name, "kv_cache": scales}))
        flags += f" --quantization-param-path {tmp_path / 'scales'}"
    _, seen = serve_tiny(name, tmp_path, flags, tolerance=FP8_TOLERANCE)
    assert any(event.startswith(f"torch.float8_{kind}") for event in seen)
    assert bool(seen["scaled"]) == (name == "llama")


@pytest.mark.parametrize("name", ["llama", "deepseek"])
def test_deterministic_inference(name, tmp_path):
    _, seen = serve_tiny(name, tmp_path, DETERMINISTIC)
    assert seen["invariant"] and not seen["not invariant"]
    assert bool(seen["attention"]) == (name == "llama")


@pytest.mark.parametrize(
    ("name", "flags", "reason"),
    [
        ("llama", "--enable-deterministic-inference", "--enable-deterministic-inference without --disable-radix-cache"),
        ("llama", "--speculative-algorithm STANDALONE --speculative-draft-model-path {}", "draft models"),
        ("gpt-oss", NGRAM, "windows with trees of drafts"),
        ("deepseek", NGRAM, "MLA with trees of drafts"),
    ],
)
def test_refusals_at_start_up(name, flags, reason, tmp_path):
    save_tiny(name, tmp_path)
    with pytest.raises(RuntimeError, match=f"heedful does not support {reason}"):
        engine.run(tmp_path, [], 0, flags.format(tmp_path))


def test_types_without_a_kernel_are_refused_at_start_up(tmp_path):
    save_tiny("llama", tmp_path)
    with pytest.raises(RuntimeError, match=r"(?s)_check_kernels.*Error: k"):
        engine.run(tmp_path, [], 0, "--kv-cache-dtype fp8_e4m3")
