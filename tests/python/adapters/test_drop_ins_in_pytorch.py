"""The drop-ins' less usual calls under torch.compile and autograd."""

import pytest
import torch

from expectations import ints, offsets, shuffled_pages
from harness import E4M3
from harness.values import rotary_tables
from heedful.compat import _padding, cutlass_mla, flash_attn, flash_attn_3, flash_mla

pytestmark = pytest.mark.filterwarnings("ignore:.*heedful copied")


class Calls:
    """Each takes queries of `[2, 3, 4, 576]` and a cache of `[3, 16, 2, 576]`, which it may write."""

    def __init__(self, backend):
        self.lengths, self.starts = ints(backend, [5, 9]), offsets(backend, [2, 4])
        self.table = shuffled_pages(backend, 2, 1)
        self.slots = backend.random().integers(-1, 16, 2, 3, 10)
        self.cos, self.sin = rotary_tables(16, 32, backend.half, backend.device)

    def prompt(self, q, cache):
        return flash_attn.flash_attn_func(q[:, :1, :, :64], q[..., :64], q[..., :64], return_attn_probs=True)[:2]

    def spare_rows(self, q, cache, dim=64):
        new, caches = q[:, :, :2, :dim], (cache[..., :dim], cache[..., 64 : 64 + dim])
        step = q[..., :dim], *caches, new, new, self.cos, self.sin, self.lengths
        return flash_attn.flash_attn_with_kvcache(*step, softcap=-1.0, return_softmax_lse=True)

    def head_dim_59(self, q, cache):
        return self.spare_rows(q, cache, 59)

    def fp8_step(self, q, cache):
        (k, v), new = cache[:2, ..., :128].to(E4M3).chunk(2, -1), q[:, :, :2, :64].to(E4M3)
        rotary, half = (self.cos.to(E4M3), self.sin.to(E4M3)), self.lengths.new_full((2, 2), 0.5, dtype=torch.float32)
        step = new, k, v, new, new, None, *rotary, self.lengths
        return flash_attn_3.flash_attn_with_kvcache(*step, v_descale=half, return_softmax_lse=True)[:2]

    def qv_in_a_window(self, q, cache):
        (qv, rope), (v, k), (v_cache, k_cache) = (x.split([512, 64], -1) for x in (q, q[:, :, :2], cache))
        step = rope, k_cache, v_cache, k, v, qv, self.cos, self.sin, self.lengths
        options = {"page_table": self.table, "window_size": (3, 0), "attention_chunk": 8, "return_softmax_lse": True}
        return flash_attn_3.flash_attn_with_kvcache(*step, **options)[:2]

    def combine(self, q, cache):
        return flash_attn_3.flash_attn_combine(q[:, None, ..., :64].float(), q[:, None, ..., 0].float())

    def several_kv_heads(self, q, cache):
        return flash_mla.flash_mla_with_kvcache(q, cache, self.table, self.lengths, 512, *flash_mla.get_mla_metadata())

    def no_rope_part(self, q, cache):
        return self.several_kv_heads(q[..., :512], cache[..., :512])

    def mla_prefill(self, q, cache):
        return flash_mla.flash_attn_varlen_qkvpacked_func(q.flatten(0, 1)[..., :512], self.starts, 4, 192)

    def sparse_decode(self, q, cache):
        first, second = cache.chunk(2, 2)
        lists = self.slots, q[0, 0, :, 0].float(), second, self.slots, self.lengths, self.lengths - 2
        return flash_mla.flash_mla_with_kvcache(
            q, first, None, None, 512, *flash_mla.get_mla_metadata(), None, False, False, *lists
        )

    def sparse_prefill(self, q, cache):
        indices, sinks = self.slots[:, :1] * 2, q[0, 0, :, 0].float()
        return flash_mla.flash_mla_sparse_fwd(q[:, 0], cache[0, :, :1], indices, 0.04, 512, sinks, self.lengths)

    def cutlass(self, q, cache):
        queries = q[:, 0].split([512, 64], -1)
        return (cutlass_mla.cutlass_mla_decode(*queries, cache[:, :, 0], self.lengths, self.table, None, 0.04),)


@pytest.fixture(params=[name for name in vars(Calls) if not name.startswith("_")])
def call(request, backend, monkeypatch):
    backend.require_hardware()
    if request.param == "head_dim_59":  # The CPU, too, then takes the path that a GPU needs.
        monkeypatch.setattr(_padding, "is_needed", lambda _: True)
    return getattr(Calls(backend), request.param)


@pytest.fixture
def tensors(backend):
    random = backend.random()
    return random.normal(2, 3, 4, 576, dtype=backend.half), random.normal(3, 16, 2, 576, dtype=backend.half)


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_to_one_graph(call, tensors, dynamic):
    torch.compiler.reset()
    (q, cache), copy = tensors, tensors[1].clone()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    torch.testing.assert_close((compiled(q, copy), copy), (call(q, cache), cache), rtol=0, atol=0)


def test_only_backward_raises(call, tensors):
    (q, cache), copy = tensors, tensors[1].clone()
    expected = call(q, copy)
    results = call(q.requires_grad_(), cache)
    torch.testing.assert_close((results, cache), (expected, copy), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="heedful"):
        results[0].sum().backward()
