"""Each sequence of a packed batch gets what "eager" gives it alone."""

import itertools

import pytest
import torch
from packaging.version import Version

from expectations import assert_as_close_as_the_default, goes_to_pytorch, offsets
from harness import FP32
from tiny_transformers import (
    DECODERS,
    GROUPED,
    VOCABULARY,
    assert_as_eager,
    assert_no_mask,
    build,
    integration,
    transformers,
)

LENGTHS = [9, 1, 30, 4]
TOKENS = sum(LENGTHS)

pytestmark = pytest.mark.usefixtures("no_gradients")


def positions(backend, *rows):
    return torch.tensor([[place for length in row for place in range(length)] for row in rows], device=backend.device)


def packed(backend, marks):
    inputs = {"input_ids": backend.random().integers(3, VOCABULARY, 1, TOKENS).long()}
    inputs["position_ids"] = positions(backend, LENGTHS)
    inputs["use_cache"] = marks == "cu_seq_lens"  # With a cache, transformers does not look for restarts.
    if marks != "position_ids":
        inputs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets(backend, LENGTHS))
        inputs |= dict.fromkeys(("max_length_q", "max_length_k"), max(LENGTHS))
    return inputs


def assert_as_alone(backend, dtype, kind, inputs, prepare=lambda model: model):
    def alone(dtype):
        model = build(backend, kind, DECODERS[kind], "eager", dtype)
        return torch.cat([model(tokens).logits for tokens in inputs["input_ids"].split(LENGTHS, 1)], 1)

    ours = prepare(build(backend, kind, DECODERS[kind], "heedful", dtype))(**inputs).logits
    assert_as_close_as_the_default(ours.detach(), alone(dtype).detach(), alone(FP32).detach())


def assert_ragged(calls, lengths):
    assert_no_mask(calls)
    assert {tuple(call["cu_seqlens_q"].diff().tolist()) for call in calls} == {tuple(lengths)}
    assert {call["max_seqlen_k"] for call in calls} == {max(lengths)}


@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens", "both"])
@pytest.mark.parametrize("kind", DECODERS)
def test_a_packed_row(backend, calls, kind, marks):
    if (kind, marks) == ("gpt_oss", "position_ids") and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("this version's gpt-oss does not look for restarts")
    assert_as_alone(backend, backend.sized(cpu=FP32, gpu=backend.half), kind, packed(backend, marks))
    assert_ragged(calls, LENGTHS)


@pytest.mark.parametrize("rows", [[[9, 12], [21], [1, 1, 19]], [[9, 12]]], ids=["their-own", "one-for-all"])
def test_several_rows_with_positions(cpu_backend, calls, rows):
    tokens = cpu_backend.random().integers(3, VOCABULARY, 3, 21).long()
    inputs = {"position_ids": positions(cpu_backend, *rows), "use_cache": False}
    assert_as_eager(cpu_backend, FP32, "gemma2", DECODERS["gemma2"], lambda model: model(tokens, **inputs).logits)
    assert_ragged(calls, list(itertools.chain(*rows)) * (3 // len(rows)))


def test_lengths_that_cannot_be_read_as_in_a_capture(cpu_backend, calls, monkeypatch):
    monkeypatch.setattr(integration._packed, "is_tracing", lambda _: True)
    assert_as_alone(cpu_backend, FP32, "gemma2", packed(cpu_backend, "position_ids"))
    assert [len(call["cu_seqlens_q"]) for call in calls] == [TOKENS + 1] * 2


def test_offsets_and_positions_that_differ_both_keep_sequences_apart(cpu_backend):
    inputs = packed(cpu_backend, "position_ids") | {"cu_seq_lens_q": offsets(cpu_backend, [9, 35])}
    inputs["position_ids"] = positions(cpu_backend, [10, 30, 4])
    assert_as_alone(cpu_backend, FP32, "llama", inputs)


def test_offsets_with_a_dense_mask(cpu_backend):
    causal = torch.full((1, 1, TOKENS, TOKENS), -1e30).triu(1)
    for mask in (causal, causal == 0):
        assert_as_alone(cpu_backend, FP32, "llama", packed(cpu_backend, "both") | {"attention_mask": mask})


def test_a_pattern_that_rules_cannot_say(cpu_backend):
    settings = GROUPED | {"attention_chunk_size": 8, "intermediate_size_mlp": 64, "moe_layers": []}
    inputs = packed(cpu_backend, "position_ids")
    assert_as_eager(cpu_backend, FP32, "llama4_text", settings, lambda model: model(**inputs).logits)


@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens"])
def test_training_keeps_sequences_apart(cpu_backend, calls, marks):
    with goes_to_pytorch(calls, "training mode"), torch.enable_grad():
        assert_as_alone(cpu_backend, FP32, "llama", packed(cpu_backend, marks), lambda model: model.train())


@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens"])
def test_compiling_to_one_graph(cpu_backend, marks):
    def compiled(model):
        return torch.compile(model, fullgraph=True, backend="eager")

    assert_as_alone(cpu_backend, FP32, "llama", packed(cpu_backend, marks), compiled)


def test_a_captured_graph_follows_new_positions(gpu_backend):
    gpu_backend.require_hardware()
    inputs, graph = packed(gpu_backend, "position_ids"), torch.cuda.CUDAGraph()

    def replayed(model):
        places = positions(gpu_backend, [TOKENS - 2, 2])
        model(**inputs)
        with torch.cuda.graph(graph):
            result = model(**inputs | {"position_ids": places})
        places.copy_(inputs["position_ids"])
        graph.replay()
        torch.cuda.synchronize()
        return lambda **_: result

    assert_as_alone(gpu_backend, gpu_backend.half, "llama", inputs, replayed)


@pytest.mark.parametrize("mask", [None, torch.zeros(1, 1, 8, 8)], ids=["ragged", "dense"])
@pytest.mark.parametrize(
    ("rows", "keywords"),
    [
        (2, {"cu_seq_lens_q": [0, 3, 8]}),
        (1, {"cu_seq_lens_q": [0, 5, 3, 8]}),
        (1, {"cu_seq_lens_q": [0, 3, 9]}),
        (1, {"cu_seq_lens_k": [0, 3, 8]}),
    ],
    ids=["two-rows", "falling", "too-long", "keys-alone"],
)
def test_bad_offsets_are_refused(cpu_backend, rows, keywords, mask):
    states = cpu_backend.random().normal(3, rows, 2, 8, 16)
    keywords = {name: torch.tensor(values) for name, values in keywords.items()}
    with pytest.raises(ValueError, match=r"^cu_seq_lens_[qk]: "):
        integration.attention_forward(torch.nn.Module(), *states, mask, **keywords)
