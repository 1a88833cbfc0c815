"""With gradients left on, the forward pass runs on heedful, and only the backward pass raises."""

import pytest
import torch

import heedful
import heedful.integrations.torch
from heedful.compat import flash_attn


def assert_backward_raises(result, source):
    """Also where another path leads to the source, which would give a part of its gradient."""
    with pytest.raises(RuntimeError, match="heedful computes no gradients"):
        torch.autograd.grad(result.float().sum() + source.float().sum(), source, retain_graph=True)


def tensors(backend):
    random = backend.random()
    halves = dict.fromkeys(("q", "out"), (2, 3, 2, 64)) | dict.fromkeys(("k", "v"), (2, 9, 2, 64))
    halves |= dict.fromkeys(("k_new", "v_new"), (2, 3, 2, 64))
    singles = {"bias": (3, 9), "sinks": (2,), "slopes": (2,), "factor": (), "cos": (9, 32), "lse": (2, 3, 2)}
    made = {name: random.normal(*shape, dtype=backend.half) for name, shape in halves.items()}
    return made | {name: random.normal(1, *shape)[0] for name, shape in singles.items()}


def attention(t):
    scores = {"bias": t["bias"], "sink_logits": t["sinks"], "alibi_slopes": t["slopes"], "v_scale": t["factor"]}
    rotary = heedful.Rotary(t["cos"], t["cos"])
    return heedful.attention(t["q"], t["k"], t["v"], rotary=rotary, return_lse=True, **scores)


def attention_in_place(t):
    new = t["k_new"], t["v_new"]
    heedful.attention(t["q"], t["k"], t["v"], append=new, seqlens_k=4, out=t["out"], lse=t["lse"])
    return t["k"], t["v"], t["out"], t["lse"]


def mla_decode(t):
    caches, new = (t["k"][:, :, 0], t["v"][:, :, 0]), (t["k_new"][:, :, 0], t["v_new"][:, :, 0])
    return heedful.mla_decode(t["q"], t["q"], *caches, scale=0.1, append=new, seqlens_k=4), t["k"], t["v"]


def append_kv(t):
    heedful.append_kv(t["k"], t["v"], t["k_new"], t["v_new"], seqlens_k=4)
    return t["k"], t["v"], heedful.attention(t["q"], t["k"], t["v"])


def apply_rotary(t):
    return (heedful.apply_rotary(t["q"], heedful.Rotary(t["cos"], t["cos"])),)


def merge_states(t):
    return heedful.merge_states([t["q"], t["k_new"]], [t["lse"], t["lse"]], return_lse=True)


def packed(t):
    return (heedful.attention_packed(heedful.pack_q(t["q"]), *heedful.pack_kv(t["k"], t["v"])),)


def numbers(t):
    return heedful.attention(t["q"], t["k"], t["v"], scale=t["factor"], return_lse=True)


def drop_in(t):
    return (flash_attn.flash_attn_func(t["q"], t["k"], t["v"], softmax_scale=t["factor"]),)


def ops(t):
    out, _ = torch.ops.heedful.attention_append(t["q"], t["k"], t["v"], t["k_new"], t["v_new"], seqlens_k=t["lengths"])
    return out, t["k"], t["v"]


TRACEABLE = [(attention, "sinks"), (attention_in_place, "k_new"), (mla_decode, "v_new"), (append_kv, "k_new")]
TRACEABLE += [(apply_rotary, "cos"), (merge_states, "lse"), (ops, "k_new")]
OTHERS = [(attention, name) for name in ("q", "k", "v", "bias", "slopes", "factor", "cos")]
OTHERS += [(packed, "q"), (packed, "v"), (numbers, "factor"), (drop_in, "k"), (drop_in, "factor")]


@pytest.mark.parametrize(
    ("function", "name", "compiled"),
    [*((*case, False) for case in TRACEABLE + OTHERS), *((*case, True) for case in TRACEABLE)],
)
def test_only_the_backward_pass_raises(backend, function, name, compiled):
    lengths = {"lengths": torch.tensor([4, 2], device=backend.device)}
    expected, inputs = function(tensors(backend) | lengths), tensors(backend) | lengths
    inputs[name].requires_grad_()
    torch.compiler.reset()
    results = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(inputs)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    for result in results:
        assert_backward_raises(result, inputs[name])


def test_results_are_plain_with_gradients_off(backend):
    inputs = tensors(backend)
    inputs["k_new"].requires_grad_()
    with torch.no_grad():
        assert not any(each.requires_grad for each in attention_in_place(inputs))


def test_what_does_not_pass_through_heedful_still_trains(backend):
    inputs = tensors(backend)
    q = inputs["q"].requires_grad_()
    out, _ = attention(inputs)
    (q * out.detach()).sum().backward()
    assert torch.equal(q.grad, out)


def test_caches_and_inputs_may_be_views_from_unbind(backend):
    random = backend.random()
    weight, cos = random.normal(64, dtype=backend.half).requires_grad_(), random.normal(9, 32)
    caches = [tuple(layer) for layer in random.normal(2, 2, 1, 9, 2, 64, dtype=backend.half)]
    for length in (4, 5):
        for cache in caches:
            q, k, v = random.normal(3, 1, 1, 2, 64, dtype=backend.half) * weight
            heedful.apply_rotary(q, heedful.Rotary(cos, cos), out=q)
            assert_backward_raises(heedful.attention(q, *cache, append=(k, v), seqlens_k=length), weight)
            assert torch.equal(cache[1][:, length], v.detach()[:, 0])


def test_caches_may_be_unbound_anew_for_each_step(backend):
    inputs = tensors(backend)
    new, both = inputs["k_new"].requires_grad_(), torch.stack([inputs["k"], inputs["v"]])
    for length in (0, 3):
        assert_backward_raises(heedful.attention(inputs["q"], *both, append=(new, new), seqlens_k=length), new)
        assert_backward_raises(both[1], new)


def test_fp8_results_and_caches(backend):
    inputs = tensors(backend)
    new, caches = inputs["k_new"].requires_grad_(), [inputs[name].to(torch.float8_e4m3fn) for name in "kv"]
    out = heedful.attention(inputs["q"], *caches, append=(new, new), seqlens_k=4, out_dtype=torch.float8_e4m3fn)
    for result in (out, *caches):
        assert_backward_raises(result, new)


@pytest.mark.parametrize(
    ("corrupt", "obstacle"),
    [
        (torch.Tensor.requires_grad_, "a leaf"),
        (lambda out: out.requires_grad_()[:], "a view of one"),
        (torch.inference_mode()(torch.clone), "an inference tensor"),
        (torch.Tensor.numpy, "no PyTorch tensor"),
    ],
)
def test_a_write_that_autograd_cannot_record_is_refused_first(corrupt, obstacle):
    new, (k, v) = torch.ones(1, 1, 2, 16, requires_grad=True), torch.zeros(2, 1, 9, 2, 16)
    with pytest.raises(ValueError, match=f"^out: .*{obstacle}"):
        heedful.attention(new, k, v, append=(new, new), seqlens_k=0, out=corrupt(torch.zeros(1, 1, 2, 16)))
    assert not k.any()
    assert not k.requires_grad


def test_explaining_and_planning_record_nothing():
    new, k, v = torch.ones(1, 1, 2, 16, requires_grad=True), torch.zeros(1, 9, 2, 16), torch.zeros(1, 9, 2, 16)
    for function in (heedful.explain, heedful.plan):
        function(new, k, v, append=(new, new), seqlens_k=0)
    assert not k.requires_grad
