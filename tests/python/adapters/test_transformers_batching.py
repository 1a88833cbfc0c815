"""`generate_batch` reads transformers' paged cache in place, and gives the log-probabilities of "eager" attention."""

import collections

import pytest
import torch
from packaging.version import Version

import heedful
from expectations import assert_as_close_as_the_default
from harness import BF16, FP32, Backend
from tiny_transformers import DECODERS, GROUPED, VOCABULARY, assert_no_mask, build, transformers

NEW_TOKENS, PAGE_SIZE, LAYERS = 12, 16, 4
MODELS = {kind: DECODERS[kind] | {"num_hidden_layers": LAYERS} for kind in ("llama", "gemma2", "gpt_oss")}
MODELS["mistral"] = MODELS["llama"] | {"sliding_window": 20}  # Every layer has the window.
VERSION = Version(transformers.__version__)


def random_prompts(lengths=(50, 3, 17, 1, 33, 8)):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def generate_batch(model, prompts, **batching):
    """The default budget of tokens cuts prompts into chunks, and mixes those with decoding."""
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    batching = {page: PAGE_SIZE, "num_blocks": 64, "max_batch_tokens": 14, "return_logprobs": True} | batching
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    return list(model.generate_batch(prompts, generation, transformers.ContinuousBatchingConfig(**batching)).values())


@torch.no_grad()
def log_probabilities(model, results):
    """`[tokens, vocabulary]`: what the model expects at each generated token, with no cache."""
    rows = [torch.tensor([each.prompt_ids + each.generated_tokens], device=model.device) for each in results]
    return torch.cat([model(row).logits[0, -NEW_TOKENS - 1 : -1] for row in rows]).double().log_softmax(-1).cpu()


def assert_generates_as_eager(backend, dtype, kind, settings, prompts, **batching):
    results = generate_batch(build(backend, kind, settings, "heedful", dtype), prompts, **batching)
    assert [(each.error, each.prompt_ids) for each in results] == [(None, prompt) for prompt in prompts]
    tokens = torch.tensor([each.generated_tokens for each in results]).flatten()
    ours = torch.tensor([each.logprobs for each in results], dtype=FP32 if dtype == FP32 else torch.float64).flatten()
    default, exact = (
        log_probabilities(build(backend, kind, settings, "eager", each), results) for each in (dtype, FP32)
    )
    assert_as_close_as_the_default(ours, *(each[range(len(tokens)), tokens] for each in (default, exact)))
    if dtype == FP32:
        assert torch.equal(tokens, exact.argmax(-1))


def planned(calls):
    """Leaves out the plain forward passes that come before the first step."""
    return [call for call in calls if call.get("cu_seqlens_q") is not None]


def assert_read_in_place(calls):
    """Keys come from pages, or else are only the step's own."""
    assert_no_mask(calls)
    assert any(call.get("page_table") is not None for call in calls)
    for call in planned(calls):
        assert call.get("page_table") is not None or call["cu_seqlens_k"] is call["cu_seqlens_q"]
        assert isinstance(call["plan"], heedful.Plan)


@pytest.mark.parametrize("budget", [14, 128], ids=["chunks", "whole-prompts"])
@pytest.mark.parametrize("kind", MODELS)
def test_generating(cpu_backend, calls, kind, budget):
    assert_generates_as_eager(cpu_backend, FP32, kind, MODELS[kind], random_prompts(), max_batch_tokens=budget)
    assert_read_in_place(calls)


@pytest.mark.parametrize("kind", MODELS)
def test_steps_that_are_padded_as_for_a_graph(cpu_backend, calls, monkeypatch, kind):
    runner = transformers.generation.continuous_batching.model_runner.ModelRunner
    monkeypatch.setattr(runner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False)
    assert_generates_as_eager(cpu_backend, FP32, kind, MODELS[kind], random_prompts(), max_batch_tokens=24)
    assert_read_in_place(calls)
    # A ring is read before it is overwritten.
    assert any(call.get("cache_rows") is not None for call in calls) == (kind != "llama")


def test_half_precision_is_not_switched_to_another_attention(cpu_backend, calls):
    assert_generates_as_eager(cpu_backend, BF16, "gpt_oss", MODELS["gpt_oss"], random_prompts())
    assert_read_in_place(calls)


@pytest.mark.parametrize(
    ("kind", "layers_to_a_plan"), [("llama", LAYERS), ("mistral", LAYERS), ("gemma2", LAYERS // 2)]
)
def test_layers_of_a_kind_share_a_plan(cpu_backend, calls, kind, layers_to_a_plan):
    generate_batch(build(cpu_backend, kind, MODELS[kind], "heedful"), random_prompts())
    assert set(collections.Counter(id(call["plan"]) for call in planned(calls)).values()) == {layers_to_a_plan}


def test_requests_share_the_pages_of_a_prefix(cpu_backend, calls):
    prefix, *endings = random_prompts([2 * PAGE_SIZE + 3, 5, 9, 2])
    assert_generates_as_eager(cpu_backend, FP32, "llama", GROUPED, [prefix + ending for ending in endings])
    first_pages = [call["page_table"][:, :2] for call in calls if call.get("page_table") is not None]
    assert any(pages.shape == (len(endings), 2) and (pages == pages[0]).all() for pages in first_pages)


@pytest.mark.skipif(Version("5.25") > VERSION, reason="this version cannot batch MLA continuously")
def test_latents_are_expanded_by_the_model(cpu_backend, calls):
    assert_generates_as_eager(cpu_backend, FP32, "deepseek_v3", DECODERS["deepseek_v3"], random_prompts())
    assert_no_mask(planned(calls))


def test_a_compiled_step(cpu_backend, calls):
    how = transformers.CompileConfig(backend="eager", mode=None, dynamic=True)
    settings, prompts = GROUPED | {"num_hidden_layers": 1}, random_prompts([20])
    assert_generates_as_eager(cpu_backend, FP32, "llama", settings, prompts, decode_compile_config=how)
    assert_read_in_place(calls)


def test_other_attention_is_left_alone(cpu_backend, calls):
    theirs = generate_batch(build(cpu_backend, "llama", GROUPED, "eager"), random_prompts())
    assert not calls
    ours = generate_batch(build(cpu_backend, "llama", GROUPED, "heedful"), random_prompts())
    assert [each.generated_tokens for each in ours] == [each.generated_tokens for each in theirs]


@pytest.mark.parametrize(
    ("kind", "settings", "dtype", "reason"),
    [
        ("llama", GROUPED, torch.float64, "float64"),
        ("bart", {"d_model": 64, "decoder_layers": 1, "decoder_ffn_dim": 64}, FP32, "position_ids"),
        ("diffllama", GROUPED, FP32, "attend once"),
        ("doge", GROUPED, FP32, "dense mask"),
        ("llama", GROUPED | {"sliding_window": 8}, FP32, "window"),
        ("llama", GROUPED | {"is_causal": False}, FP32, "layer 0"),
    ],
    ids=["type", "positions", "twice", "mask", "unused-window", "bidirectional"],
)
def test_a_model_that_would_go_wrong_is_refused_at_once(cpu_backend, kind, settings, dtype, reason):
    with pytest.raises(ValueError, match=rf"^attn_implementation: cannot batch .*{reason}"):
        generate_batch(build(cpu_backend, kind, settings, "heedful", dtype), random_prompts())


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["plain", "graphs", "graphs-async"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_on_a_gpu(calls, monkeypatch, kind, mode):
    backend, replays, replay = Backend("sm80"), [], torch.cuda.CUDAGraph.replay  # The name only picks device and type.
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    how = {"use_cuda_graph": mode != "plain", "use_async_batching": mode == "graphs-async", "max_batch_tokens": 24}
    assert_generates_as_eager(backend, backend.half, kind, MODELS[kind], random_prompts(), **how)
    assert_read_in_place(calls)
    assert bool(replays) == (mode != "plain")
