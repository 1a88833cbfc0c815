"""Counts beyond a grid's axes, and lengths at which nothing may grow with len_q x len_k."""

import pytest
import torch

import heedful
from harness import E4M3, WORKERS, Case, accuracy, oracle
from harness.values import Values

MEGABYTE = 2**20


@pytest.mark.parametrize("shape", [(65537, 1, 1, 64), (1, 1, 65537, 64)])
def test_more_sequences_or_heads_than_a_grid_axis(backend, shape):
    backend.require_hardware()
    labels = (torch.arange(65537, device=backend.device) % 251).to(backend.half)
    v = labels[:, None].repeat(1, 64).view(shape)
    zeros = torch.zeros_like(v)
    assert torch.equal(heedful.attention(zeros, zeros, v, out=torch.full_like(v, -1), backend=backend.name), v)


def test_too_many_tokens_is_an_error(backend):
    q = backend.random().normal(1, 1, 1, 64, dtype=backend.half)
    k = q.expand(1, 2**31, 1, 64)
    with pytest.raises(ValueError, match=r"2147483647|2\^31"):
        heedful.attention(q, k, k, backend=backend.name)


def test_a_million_causal_tokens_need_little_memory(gpu_backend):
    gpu_backend.require_hardware()
    tokens = 2**20
    random = gpu_backend.random()
    q, k, v, out = (random.normal(1, tokens, 1, 128, dtype=gpu_backend.half) for _ in range(4))
    lse = random.normal(1, tokens, 1)
    heedful.attention(q[:, :512], k[:, :512], v[:, :512], causal=True)  # loads the kernels

    def held_outside_pytorch():
        free, total = torch.cuda.mem_get_info()  # of the whole GPU, so other workers' memory would count too
        return total - free - torch.cuda.memory_reserved() if WORKERS == 1 else 0

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() + held_outside_pytorch()
    heedful.attention(q, k, v, causal=True, out=out, lse=lse, backend=gpu_backend.name)
    torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() + held_outside_pytorch() - before < 64 * MEGABYTE
    assert heedful.explain(q, k, v, causal=True).workspace_bytes < 64 * MEGABYTE

    for end in (32, 2**16 + 16, tokens):
        rows = slice(end - 32, end)
        expected = oracle.attention(Case([(32, end)], causal=True), Values(q[0, rows], k[0, :end], v[0, :end]))
        assert accuracy.judge(out[0, rows], lse[0, rows], expected, gpu_backend.half, [32]) is None, f"rows up to {end}"


@pytest.mark.parametrize("options", [{}, {"dtype": E4M3}, {"dim": 256}, {"softcap": 30.0}])
def test_a_long_causal_prompt_with_no_grouped_heads(gpu_backend, options):
    """Hopper runs clusters of two CTAs here, so that the first CTA has a tile of which it sees nothing."""
    gpu_backend.require_hardware()
    case = Case([(8300, 8411)], heads=9, kv_heads=9, causal=True).but(**options)
    gpu_backend.check_variant(case, sm90="prefill" if case.dtype == E4M3 else "multicast")


@pytest.mark.parametrize("dim", [64, 128])
def test_many_prompts_of_a_thousand_tokens(gpu_backend, dim):
    """On Hopper the last cluster of each prompt has a CTA with few queries or none."""
    gpu_backend.require_hardware()
    case = Case([(1200 if dim == 128 else 1100, 1031)] * 33, heads=16, kv_heads=16, dim=dim)
    gpu_backend.check_variant(case, sm90="multicast")
