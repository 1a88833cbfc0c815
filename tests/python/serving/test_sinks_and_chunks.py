"""Sink tokens, sink logits and chunks."""

import math

import pytest
import torch

from harness import BF16, FP16, FP32, Case
from harness.values import per_token

MIXED = Case([(1, 1500), (300, 900), (200, 130), (5, 70), (2, 0)], heads=4, kv_heads=2, dtype=FP16, q_form="varlen")


@pytest.mark.parametrize("k_form", ["batched", "paged"])
@pytest.mark.parametrize("left", [0, 100])
@pytest.mark.parametrize("sink_tokens", [1, 4, 130, 2000])
def test_sink_tokens(backend, sink_tokens, left, k_form):
    backend.check(MIXED.but(causal=True, window=(left, None), sink_tokens=sink_tokens, k_form=k_form))


@pytest.mark.parametrize("options", [{"splits": 5}, {"leftpad": [3, 70, 0, 9, 1]}, {"align": "start"}, {"chunk": 600}])
def test_sink_tokens_with_other_options(backend, options):
    backend.check(MIXED.but(window=(64, 10), sink_tokens=7, **options))


def test_sink_tokens_are_not_skipped(backend):
    sinks = per_token(17 * (torch.arange(4096) < 4))
    assert (backend.check(Case([(1, 4096)], window=(63, 0), sink_tokens=4), q=0, v=sinks).out == 1).all()


@pytest.mark.parametrize("options", [{}, {"causal": True, "window": (127, 0)}, {"splits": 4}, {"q_tokens": 600}])
@pytest.mark.parametrize("logit_type", [FP32, BF16, FP16])
def test_sink_logits(backend, logit_type, options):
    backend.check(MIXED.but(sink_logits=logit_type, **options))


@pytest.mark.parametrize("splits", [1, 2, 16])
def test_the_sink_logit_counts_once(backend, splits):
    result = backend.check(Case([(1, 128)], sink_logits=FP32, splits=splits), q=0, v=1, sink_logits=math.log(128))
    assert (result.out == 0.5).all()


def test_extreme_sink_logits(backend):
    backend.check(MIXED.but(dtype=BF16, sink_logits=FP32), sink_logits=[-math.inf, -1e30, 1e30, 40])


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "align": "start"}, {"window": (50, 20)}])
@pytest.mark.parametrize("chunk", [1, 7, 128, 200, 2**31 - 1])
def test_chunks(backend, chunk, options):
    backend.check(MIXED.but(chunk=chunk, **options))


def test_chunks_free_the_pages_before_them(backend):
    backend.check(MIXED.but(chunk=256, causal=True, k_form="paged", splits=3))
