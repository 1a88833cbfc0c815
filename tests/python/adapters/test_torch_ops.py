"""The custom ops, and torch.compile on everything that is built on them."""

import inspect
import re

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace as jit_trace  # newer releases have no torch.jit.trace

import heedful
import heedful.integrations.torch
from compiling import assert_compiles, assert_refused_in_one_graph
from expectations import ints, offsets, shuffled_pages
from harness import E4M3, FP32
from harness.values import rotary_tables
from heedful.compat import cutlass_mla, flash_attn, flash_attn_3, flash_mla

ops = torch.ops.heedful

ROTARY = (
    "Tensor? rotary_cos, Tensor? rotary_sin, Tensor? rotary_positions_q, Tensor? rotary_positions_k, "
    "bool? rotary_interleaved, str? rotary_keys"
)
CACHE = f"Tensor? seqlens_k, Tensor? cu_seqlens_new, Tensor? cache_rows, Tensor? page_table, {ROTARY}"
STEP = (
    "float? scale, bool? causal, Tensor? cu_seqlens_q, Tensor? seqlens_q, Tensor? leftpad_k, Tensor? q_scale, "
    "Tensor? out_scale, Tensor? splits_per_sequence, SymInt? max_seqlen_q, SymInt? max_seqlen_k, SymInt? splits, "
    f"bool? batch_invariant, SymInt? sm_margin, {CACHE}, ScalarType? out_dtype, bool? return_lse"
)
ATTENTION = (
    f"{STEP}, str? align, SymInt? window_left, SymInt? window_right, SymInt? sink_tokens, SymInt? chunk, "
    "float? softcap, Tensor? mask, Tensor? tree_mask, Tensor? alibi_slopes, Tensor? bias, Tensor? sink_logits, "
    "Tensor? cu_seqlens_k, Tensor? k_scale, Tensor? v_scale, str? accumulate"
)
RELEASED_SCHEMAS = {
    "attention": f"Tensor q, Tensor k, Tensor v, {ATTENTION}",
    "attention_append": f"Tensor q, Tensor(a!) k, Tensor(b!) v, Tensor append_0, Tensor append_1, {ATTENTION}",
    "mla_decode": f"Tensor q_latent, Tensor q_rope, Tensor kv_latent, Tensor k_rope, {STEP}, Tensor? kv_scale",
    "mla_decode_append": "Tensor q_latent, Tensor q_rope, Tensor(a!) kv_latent, Tensor(b!) k_rope, Tensor append_0, "
    f"Tensor append_1, {STEP}, Tensor? kv_scale",
    "merge_states": "Tensor[] outs, Tensor[] lses, ScalarType? out_dtype, bool? return_lse",
    "apply_rotary": f"Tensor x, {ROTARY}, Tensor? positions",
    "append_kv": f"Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, {CACHE}, Tensor? cu_seqlens_k, "
    "Tensor? slots, Tensor? k_scale, Tensor? v_scale",
}


class Index:
    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", RELEASED_SCHEMAS)
def test_an_op_has_every_option_of_its_function(name):
    in_the_schema = {argument.name for argument in getattr(ops, name).default._schema.arguments}
    spread = {"window": ["window_left", "window_right"]}
    for group in ("rotary", "block_mask", "key_lists", "extra_cache"):
        spread[group] = [f"{group}_{each}" for each in getattr(heedful, group.title().replace("_", ""))._fields]
    options = inspect.signature(getattr(heedful, name.removesuffix("_append"))).parameters
    wanted = {each for option in options for each in spread.get(option, [option])}
    assert wanted - in_the_schema <= {"out", "lse", "append", "plan", "workspace"}


@pytest.mark.parametrize("name", RELEASED_SCHEMAS)
def test_a_schema_grows_only_at_its_end(name):
    schema = str(getattr(ops, name).default._schema).replace("=None", "")
    # An operand that may now be None still takes what it took.
    schema = re.sub(r"\? (?=(q_rope|k_rope|append_1),)", " ", schema)
    assert schema.startswith(f"heedful::{name}({RELEASED_SCHEMAS[name]}, str? backend")


def samples(backend):
    def normal(*shape):
        return random.normal(*shape, dtype=backend.half)

    random, lengths = backend.random(), {"seqlens_k": ints(backend, [5, 30])}
    rotary = dict(zip(("rotary_cos", "rotary_sin"), rotary_tables(40, 64, FP32, backend.device), strict=True))
    q, caches = normal(2, 4, 3, 64).transpose(1, 2), (normal(2, 40, 2, 64), normal(2, 40, 2, 32))
    new = normal(2, 3, 2, 64), normal(2, 3, 2, 32)
    mla = normal(2, 1, 16, 512), normal(2, 1, 16, 64), normal(2, 40, 512), normal(2, 40, 64)
    states = [random.normal(2, 3, 4, 64) for _ in range(2)], [random.normal(2, 3, 4) for _ in range(2)]
    return {
        "attention": ((q, *caches), {"causal": True, "window_left": 9, "out_dtype": FP32, "return_lse": True}),
        "attention_append": ((q, *caches, *new), lengths | rotary),
        "mla_decode": (mla, {"scale": 0.04, "return_lse": True}),
        "mla_decode_append": ((*mla, normal(2, 1, 512), normal(2, 1, 64)), {"scale": 0.04} | lengths),
        "merge_states": (states, {"out_dtype": backend.half, "return_lse": True}),
        "apply_rotary": ((q,), rotary),
        "append_kv": ((*caches, *new), lengths),
    }


@pytest.mark.parametrize("name", RELEASED_SCHEMAS)
def test_opcheck(backend, name):
    results = torch.library.opcheck(getattr(ops, name).default, *samples(backend)[name])
    assert set(results.values()) == {"SUCCESS"}


def test_attention_itself_compiles(backend):
    assert_compiles(heedful.attention, *backend.random().normal(3, 1, 9, 2, 64, dtype=backend.half))


def test_a_step_compiles_with_its_writes(backend):
    def step(q, k, v, cache, lengths, table, cos, sin, out):
        rotary = heedful.Rotary(cos, sin, interleaved=True)
        heedful.append_kv(*cache, k, v, seqlens_k=0, page_table=table, k_scale=0.5)
        options = {
            "seqlens_k": lengths,
            "page_table": table,
            "causal": True,
            "out_dtype": "float32",
            "return_lse": True,
        }
        first = heedful.attention(q, *cache, append=(k, v), rotary=rotary, window=(20, None), splits=2, **options)
        second = heedful.attention(heedful.apply_rotary(q, rotary), *cache, seqlens_q=[3, 1], v_scale=2.0, **options)
        return heedful.merge_states(*zip(first, second, strict=True), out=out, return_lse=True)

    random = backend.random()
    q, (k, v) = random.normal(2, 3, 4, 64, dtype=backend.half), random.normal(2, 2, 3, 2, 64, dtype=backend.half)
    where = ints(backend, [5, 30]), shuffled_pages(backend, 2, 3), *rotary_tables(48, 64, FP32, backend.device)
    assert_compiles(step, q, k, v, random.normal(2, 6, 16, 2, 64, dtype=backend.half), *where, torch.zeros_like(q))


def test_mla_compiles_with_both_caches_in_one_buffer(backend):
    def step(q, cache, new, lengths):
        q, cache, new = ((x[..., :512], x[..., 512:]) for x in (q, cache, new))
        return heedful.mla_decode(*q, *cache, scale=0.04, append=new, seqlens_k=lengths)

    q, cache, new = (
        backend.random(i).normal(2, *axes, 576, dtype=backend.half) for i, axes in enumerate([(1, 16), (40,), (1,)])
    )
    assert_compiles(step, q, cache, new, ints(backend, [5, 30]))


def test_the_drop_ins_compile(backend):
    def run(q, cache, cos, sin, lengths, starts, q_mla, latents, table):
        varlen, new = q.flatten(0, 1), q[:, :, :2]
        metadata = flash_mla.get_mla_metadata()
        latent_q, rope_q = q_mla[..., :512], q_mla[..., 512:]
        return (
            flash_attn.flash_attn_varlen_func(varlen, varlen, varlen, starts, starts, 3, 3, return_attn_probs=True),
            flash_attn.flash_attn_with_kvcache(q, *cache, new, new, cos, sin, lengths, window_size=(-1, -1)),
            flash_attn_3.flash_attn_func(q.to(E4M3), new.to(E4M3), new.to(E4M3), causal=True, return_attn_probs=True),
            flash_attn_3.flash_attn_func(rope_q, latents[..., 512:], latents[..., :512], qv=latent_q),
            flash_mla.flash_mla_with_kvcache(q_mla, latents, table, lengths, 512, *metadata),
            cutlass_mla.cutlass_mla_decode(latent_q[:, 0], rope_q[:, 0], latents[:, :, 0], lengths, table, q, 0.04),
        )

    random = backend.random()
    shapes = (2, 3, 4, 64), (2, 2, 40, 2, 64), (2, 1, 16, 576), (2, 64, 1, 576)
    q, cache, q_mla, latents = (random.normal(*shape, dtype=backend.half) for shape in shapes)
    where = *rotary_tables(40, 64, backend.half, backend.device), ints(backend, [5, 30]), offsets(backend, [3, 3])
    assert_compiles(run, q, cache, *where, q_mla, latents, shuffled_pages(backend, 2, 1))


def test_sdpa_compiles_once_for_all_lengths(backend):
    def attend(q, k):
        return heedful.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)

    def draw(length):
        return [backend.random(heads).normal(3, heads, length, 64, dtype=backend.half) for heads in (4, 2)]

    compiled = assert_compiles(attend, *draw(33), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(*draw(70)), attend(*draw(70)))


def test_routing_and_export_leave_the_op_in_the_graph():
    class Routed(torch.nn.Module):
        def forward(self, x):
            with heedful.route_sdpa():
                return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    def keep(graph, _):
        graphs.append(graph)
        return graph

    x, graphs = torch.randn(1, 2, 9, 16), []
    assert torch.equal(torch.compile(Routed(), fullgraph=True, backend=keep)(x), Routed()(x))
    graphs.append(torch.export.export(Routed(), (x,), strict=False).graph_module)
    assert ["torch.ops.heedful.attention" in graph.code for graph in graphs] == [True, True]


@pytest.mark.parametrize(
    "trace",
    [
        lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager"),
        lambda module, x: torch.export.export(module, (x,), strict=False).module(),
    ],
    ids=["compile", "export"],
)
def test_traced_sdpa_trains(backend, calls, trace):
    class Attend(torch.nn.Module):
        def forward(self, x):
            return heedful.scaled_dot_product_attention(x, x, 2 * x, is_causal=True)

    x = backend.random().normal(1, 2, 9, 64, dtype=backend.half).requires_grad_()
    with pytest.warns(UserWarning, match="gradients"):
        out, expected = trace(Attend(), x)(x), Attend()(x)
        gradients = [torch.autograd.grad(each, x, x.detach()) for each in (out, expected)]
    assert len(calls) == 2
    assert torch.equal(out, expected)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("number", [np.int64, torch.tensor, Index])
def test_whatever_stands_for_an_int_compiles(backend, number):
    def attend(q, k, cos):
        q = heedful.apply_rotary(q, heedful.Rotary(cos, cos), positions=three)
        first = heedful.attention(q, k, k, window=(three, None), seqlens_k=seven, splits=three, chunk=seven)
        return first, heedful.attention(q, k, k, window=pair), heedful.attention(q, k, k, window=None)

    random, three, seven, pair = backend.random(), number(3), number(7), torch.tensor([3, 1])
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_compiles(attend, *random.normal(2, 2, 9, 2, 64, dtype=backend.half), random.normal(9, 32))


def test_compiled_sequences_cannot_append_to_one_row():
    def step(new, k, v):
        return heedful.attention(new, k, v, append=(new, new), seqlens_k=3, cache_rows=0)

    with pytest.raises(ValueError, match=r"^cache_rows: got one row for 2 sequences"):
        torch.compile(step, fullgraph=True, backend="eager")(torch.ones(2, 1, 2, 16), *torch.zeros(2, 2, 9, 2, 16))


def test_an_op_reads_the_negative_bit(backend):
    q, k, v = backend.random().normal(3, 1, 9, 2, 64, dtype=backend.half)
    assert torch.equal(ops.attention(q, k, torch._neg_view(v))[0], heedful.attention(q, k, -v))


@pytest.mark.parametrize("function", [heedful.attention, ops.attention, flash_attn.flash_attn_func])
def test_no_tangent_is_silently_dropped(function):
    x = torch.randn(1, 9, 2, 16)
    with forward_ad.dual_level():
        function(x, x, x)
        with pytest.raises(ValueError, match="k: it requires gradients"):
            function(x, forward_ad.make_dual(x, x), x)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("trace", [lambda f, x: make_fx(f)(x), jit_trace], ids=["make_fx", "jit"])
def test_other_tracers_record_the_call_or_are_refused(trace):
    def attend(x):
        return heedful.scaled_dot_product_attention(x, x, x), flash_attn.flash_attn_func(x, x, x, causal=True)

    first, second = torch.randn(2, 1, 9, 2, 16)
    torch.testing.assert_close(trace(attend, first)(second), attend(second), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"^q: make_fx or torch\.jit is tracing it"):
        trace(lambda x: heedful.attention(x, x, x), first)


@pytest.mark.parametrize(
    ("scale", "complaint"),
    [(0.0, ".*neither 0"), (-1e-40, ".*subnormal"), (float("nan"), ".*finite"), (1e39, ".*finite")],
)
def test_a_bad_scale_is_refused_as_in_a_direct_call(scale, complaint):
    new, caches = torch.ones(1, 1, 2, 16), torch.zeros(2, 1, 9, 2, 16)

    def step(k, v):
        return heedful.attention(new, k, v, seqlens_k=3, append=(new, new), k_scale=scale)

    with pytest.raises(ValueError, match=f"^k_scale: {complaint}"):
        step(*caches)
    assert_refused_in_one_graph(step, *caches, message=f"k_scale: {complaint}")
    assert not caches.any()


def test_a_plan_is_refused_in_one_graph():
    x = torch.randn(1, 9, 2, 16)
    plan = heedful.plan(x, x, x)
    assert_refused_in_one_graph(
        lambda x: heedful.attention(x, x, x, plan=plan), x, message="plan: a traced call makes its own"
    )
