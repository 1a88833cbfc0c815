"""heedful.scaled_dot_product_attention means what PyTorch's does, and route_sdpa sends PyTorch's to it."""

import concurrent.futures
import inspect
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

import heedful
from harness import BF16, FP32, accuracy
from heedful import _torch
from heedful._torch import direct, sdpa

pytestmark = pytest.mark.filterwarnings("error:heedful")


def assert_as_pytorch(out, q, k, v, mask=None, **options):
    wide_mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        exact = pytorch_sdpa(q.double(), k.double(), v.double(), wide_mask, **options)
    assert (out.shape, out.dtype) == (exact.shape, q.dtype)
    assert (out.double() - exact).norm() <= accuracy.RELATIVE_L2[q.dtype] * exact.norm()


@pytest.mark.parametrize(
    ("q_axes", "kv_axes", "options"),
    [
        ((2, 4, 33), (2, 4, 70), {}),
        ((2, 4, 33), (2, 4, 70), {"is_causal": True, "scale": 0.05}),
        ((2, 4, 70), (2, 4, 33), {"is_causal": True}),
        ((2, 6, 33), (2, 2, 70), {"enable_gqa": True}),
        ((2, 6, 33), (1, 2, 70), {"enable_gqa": True}),
        ((2, 4, 33), (2, 1, 70), {}),
        ((1, 1, 33), (2, 4, 70), {}),
        ((33,), (70,), {}),
        ((3, 33), (70,), {}),
        ((2, 3, 4, 33), (3, 4, 70), {}),
        ((0, 4, 33), (0, 4, 70), {}),
        ((0, 33), (0, 70), {}),
        ((2, 0, 33), (2, 0, 70), {}),
        ((2, 4, 33), (2, 4, 70), {"scale": torch.tensor(0.05)}),
    ],
)
def test_shapes_and_options(backend, dtype, q_axes, kv_axes, options):
    random = backend.random()
    q, k, v = (random.normal(*axes, dim, dtype=dtype) for axes, dim in ((q_axes, 64), (kv_axes, 64), (kv_axes, 32)))
    assert_as_pytorch(heedful.scaled_dot_product_attention(q, k, v, **options), q, k, v, **options)


@pytest.mark.parametrize("boolean", [True, False])
@pytest.mark.parametrize(
    ("outer", "mask_shape"),
    [((2, 4), (33, 70)), ((2, 4), (2, 1, 1, 70)), ((4,), (4, 33, 70)), ((2, 3, 4), (3, 1, 33, 70))],
)
def test_masks(backend, boolean, outer, mask_shape):
    random = backend.random()
    q, (k, v) = random.normal(*outer, 33, 64, dtype=backend.half), random.normal(2, *outer, 70, 64, dtype=backend.half)
    mask = random.normal(*mask_shape) > -0.5 if boolean else random.normal(*mask_shape, dtype=backend.half)
    if mask_shape[-2] > 1:
        mask[..., 5, :] = False if boolean else -torch.inf
    assert_as_pytorch(heedful.scaled_dot_product_attention(q, k, v, mask), q, k, v, mask)


def test_the_result_has_the_layout_of_the_query(backend):
    x = backend.random().normal(2, 4, 33, 64, dtype=backend.half)
    assert heedful.scaled_dot_product_attention(x, x, x).is_contiguous()
    x = x.transpose(1, 2)
    assert heedful.scaled_dot_product_attention(x, x, x).transpose(1, 2).is_contiguous()


QUERY_LAYOUTS = {
    "contiguous": lambda x: x[0].contiguous(),
    "heads innermost": lambda x: x[0].transpose(1, 2).contiguous().transpose(1, 2),
    "gaps": lambda x: x[0, :, :, ::2],
    "one query": lambda x: x[0, :, :, :1].contiguous(),
    "expanded": lambda x: x[0, :1].expand(2, -1, -1, -1),
    "copied": lambda x: x[0].mT.contiguous().mT,
}


@pytest.mark.filterwarnings("ignore:.*heedful copied")
@pytest.mark.parametrize("dim_v", [64, 32])
@pytest.mark.parametrize("layout", QUERY_LAYOUTS)
def test_the_direct_path_gives_what_the_general_one_does(backend, monkeypatch, layout, dim_v):
    random = backend.random()
    x = random.normal(3, 2, 4, 10, 64, dtype=backend.half)
    q, k, v = QUERY_LAYOUTS[layout](x), x[1, :, :2], x[2, :, :2, :, :dim_v]
    if layout == "copied":
        k = k.mT.contiguous().mT
    call = q, k, v, random.normal(10, dtype=backend.half)
    attempted = direct.attempt(sdpa._FORMS["fp32"], *call, True, 0.1, True)
    monkeypatch.setattr(direct, "attempt", lambda *_: None)
    general = heedful.scaled_dot_product_attention(*call, 0.0, True, 0.1, True)
    assert torch.equal(attempted, general)
    for axes in ((0, 1, 2, 3), (0, 2, 1, 3)):
        assert attempted.permute(axes).is_contiguous() == general.permute(axes).is_contiguous()


def test_the_direct_path_passes_its_options_and_no_others(calls):
    x, mask = torch.zeros(1, 2, 3, 16, dtype=BF16), torch.ones(3, 3, dtype=torch.bool)
    direct.attempt(sdpa._FORMS["fp16"], x, x, x, mask, True, 0.5, False)
    defaults = inspect.signature(heedful.explain).parameters
    (options,) = calls
    changed = {name for name, value in options.items() if value is not defaults[name].default}
    assert changed == {"q", "k", "v", "mask", "causal", "align", "scale", "accumulate"}


def test_the_direct_path_leaves_only_what_autograd_would_record():
    x = torch.zeros(1, 2, 3, 16)
    trained, bias = x.clone().requires_grad_(), torch.zeros(3, 3, requires_grad=True)
    for call in ((x, x, trained, None), (x, x, x, bias)):
        assert direct.attempt(sdpa._FORMS["fp32"], *call, False, None, False) is None
        with torch.no_grad():
            assert direct.attempt(sdpa._FORMS["fp32"], *call, False, None, False).grad_fn is None


def test_the_direct_path_hides_no_error_but_a_refusal():
    x = torch.zeros(1, 2, 16, 3).mT
    with pytest.raises(UserWarning, match="heedful copied"), warnings.catch_warnings():
        warnings.simplefilter("error")
        direct.attempt(sdpa._FORMS["fp32"], x, x, x, None, False, None, False)


def test_the_direct_path_keeps_no_tensor_alive():
    x = torch.zeros(1, 2, 3, 16)
    references = sys.getrefcount(x)
    for value in (x, x[:, :1], x[0]):  # One is computed, one refused by the library, and one by the extension.
        direct.attempt(sdpa._FORMS["fp32"], x, x, value, None, False, None, False)
    del value
    assert sys.getrefcount(x) == references


def test_autocast(backend):
    q, k, v = backend.random().normal(3, 2, 4, 33, 64)
    with torch.autocast(backend.device.type, backend.half):
        out = heedful.scaled_dot_product_attention(q, k, v.to(backend.half))
    assert_as_pytorch(out, q.to(backend.half), k.to(backend.half), v.to(backend.half))


def assert_goes_to_pytorch(lack, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        heedful.scaled_dot_product_attention(*args, **options)
        torch.manual_seed(0)
        out = heedful.scaled_dot_product_attention(*args, **options)
    (message,) = [str(each.message) for each in caught if "heedful" in str(each.message)]
    assert lack in message
    torch.manual_seed(0)
    assert torch.equal(out, pytorch_sdpa(*args, **options))
    return out


@pytest.mark.parametrize("trained", ["qkvm", "v", "m"])
def test_the_forward_pass_is_heedfuls_and_the_backward_pass_pytorchs(backend, calls, trained):
    shapes = {"q": (2, 4, 16, 64), "k": (2, 2, 16, 64), "v": (2, 2, 16, 64), "m": (16, 16)}
    random, options = backend.random(), {"scale": 0.1, "enable_gqa": True}
    inputs = [
        random.normal(*shape, dtype=backend.half).requires_grad_(name in trained) for name, shape in shapes.items()
    ]
    wanted, weights = [each for each in inputs if each.requires_grad], random.normal(*shapes["q"], dtype=backend.half)
    out = heedful.scaled_dot_product_attention(*inputs, **options)
    assert len(calls) == 1
    assert_as_pytorch(out, *inputs, **options)
    with pytest.warns(UserWarning, match="PyTorch computes the backward pass"):
        gradients = torch.autograd.grad(out.mul_(weights).sum(), wanted)
    torch.testing.assert_close(gradients, torch.autograd.grad(pytorch_sdpa(*inputs, **options), wanted, weights))


def test_second_derivatives_of_one_tensor_in_three_places():
    def derivatives(attend):
        (first,) = torch.autograd.grad(attend(x, x, x, is_causal=True).square().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    x = torch.randn(1, 2, 9, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH):
        expected = derivatives(pytorch_sdpa)
    with pytest.warns(UserWarning, match="backward pass"):
        ours = derivatives(heedful.scaled_dot_product_attention)
    for got, wanted in zip(ours, expected, strict=True):
        assert (got - wanted).norm() <= accuracy.RELATIVE_L2[FP32] * wanted.norm()


def test_training_under_autocast_and_a_route(backend, calls):
    def gradient():
        with torch.autocast(backend.device.type, backend.half):
            out = pytorch_sdpa(x, *others, mask)
        return torch.autograd.grad(out.sum(), x)

    random = backend.random()
    x, others, mask = (
        random.normal(1, 2, 16, 64).requires_grad_(),
        random.normal(2, 1, 2, 16, 64),
        random.normal(16, 16),
    )
    with heedful.route_sdpa(), pytest.warns(UserWarning, match="backward pass"):
        routed = gradient()
    assert len(calls) == 1
    torch.testing.assert_close(routed, gradient())


def test_tangents_go_to_pytorch(cpu_backend):
    x = cpu_backend.random().normal(1, 2, 9, 16)
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH), torch.no_grad():
        out = assert_goes_to_pytorch("gradients", x, x, forward_ad.make_dual(x, x))
        torch.testing.assert_close(forward_ad.unpack_dual(out).tangent, pytorch_sdpa(x, x, x))
        assert_as_pytorch(heedful.scaled_dot_product_attention(x, x, x), x, x, x)


def test_vmap_goes_to_pytorch(cpu_backend):
    q, k, v = cpu_backend.random().normal(3, 2, 4, 9, 16)
    with pytest.warns(UserWarning, match="vmap"):
        assert_as_pytorch(torch.vmap(heedful.scaled_dot_product_attention)(q, k, v), q, k, v)


def test_bf16_on_turing_needs_fp16_sums(monkeypatch):
    def lack(accumulate):
        x = torch.empty(1, 2, 9, 64, dtype=BF16, device="cuda:0")
        return sdpa.lack(x, x, x, [], 0.0, False, accumulate)

    monkeypatch.setattr(sdpa, "_usable_devices", lambda: {"cuda"})
    monkeypatch.setattr(sdpa, "_turing_gpus", lambda: {0})
    with FakeTensorMode():
        assert "Turing" in lack("fp32")
        assert lack("fp16") is None


def test_routing_keeps_fp32_sums_for_wide_heads(backend, calls):
    with heedful.route_sdpa(accumulate="fp16"):
        for dim in (128, 256):
            pytorch_sdpa(*backend.random().normal(3, 1, 2, 9, dim, dtype=backend.half))
    assert [options["accumulate"] for options in calls] == ["fp16", "fp32"]


def test_what_else_goes_to_pytorch(cpu_backend):
    x, wide = cpu_backend.random().normal(1, 4, 9, 16), cpu_backend.random().normal(1, 1, 3, 520)
    assert_goes_to_pytorch("dropout", x, x, x, dropout_p=0.5)
    assert_goes_to_pytorch("float64", x.double(), x.double(), x.double())
    assert_goes_to_pytorch("head dims", wide, wide, wide)
    assert_goes_to_pytorch("subclasses", x[:, :, :4], x, x, causal_lower_right(4, 9))
    assert_goes_to_pytorch("numbers of heads", x, x[:, :2], x[:, :1], enable_gqa=True)
    nested = torch.nested.nested_tensor([x[0, :, :4], x[0]])
    _torch._warned.clear()
    with pytest.warns(UserWarning, match="nested"):
        assert heedful.scaled_dot_product_attention(nested, nested, nested).is_nested
    with pytest.warns(UserWarning, match="meta device"):
        assert heedful.scaled_dot_product_attention(*[x.to("meta")] * 3).is_meta


def test_fp32_on_a_gpu_goes_to_pytorch(gpu_backend):
    x = gpu_backend.random().normal(1, 2, 9, 64, dtype=FP32)
    assert_goes_to_pytorch("FP32 on a GPU", x, x, x)


def test_bad_calls():
    x = torch.zeros(1, 4, 9, 16)
    with pytest.raises(ValueError, match="enable_gqa=True"):
        heedful.scaled_dot_product_attention(x, x[:, :2], x[:, :2])
    with pytest.raises(ValueError, match=r"^query: got shape"):
        heedful.scaled_dot_product_attention(x[0, 0, 0], x, x)
    with pytest.raises(TypeError, match=r"^key: got ndarray"):
        heedful.scaled_dot_product_attention(x, x.numpy(), x)
    with pytest.raises(ValueError, match=r"^attn_mask: got shape"):
        heedful.scaled_dot_product_attention(x, x, x, torch.zeros(9, 8))
    with pytest.raises(ValueError, match=r"^accumulate: got 'bf16'"):
        heedful.route_sdpa(accumulate="bf16")


def test_routing_holds_in_its_thread_and_until_it_ends(backend, calls):
    x = backend.random().normal(1, 2, 33, 64, dtype=backend.half)
    on_cpu = x.cpu()
    with heedful.route_sdpa():
        out = pytorch_sdpa(x, x, value=x, is_causal=True)
        other = threading.Thread(target=pytorch_sdpa, args=(on_cpu, on_cpu, on_cpu))
        other.start()
        other.join()
    pytorch_sdpa(x, x, x)
    assert len(calls) == 1
    assert_as_pytorch(out, x, x, x, is_causal=True)


def test_routing_falls_back_too():
    x = torch.ones(1, 2, 9, 16)
    with heedful.route_sdpa():
        with pytest.warns(UserWarning, match="dropout"):
            assert not pytorch_sdpa(x, x, x, dropout_p=1.0).any()
        with pytest.warns(UserWarning, match="MultiheadAttention"):
            torch.nn.MultiheadAttention(16, 2)(x[0], x[0], x[0], need_weights=False)


@pytest.fixture
def replaced():
    heedful.replace_sdpa()
    yield torch.nn.functional.scaled_dot_product_attention
    heedful.restore_sdpa()


def test_replacing_holds_in_every_thread_until_it_is_undone(backend, calls, replaced):
    def attend():
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    x = backend.random().normal(1, 2, 33, 64, dtype=backend.half)
    heedful.replace_sdpa()
    with concurrent.futures.ThreadPoolExecutor() as other:
        assert_as_pytorch(other.submit(attend).result(), x, x, x)
    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(), attend())
    assert len(calls) == 3
    heedful.restore_sdpa()
    assert torch.nn.functional.scaled_dot_product_attention is pytorch_sdpa


def test_the_replacement_falls_back(replaced):
    wide, x = torch.randn(1, 1, 3, 640), torch.randn(1, 2, 9, 16)
    with pytest.warns(UserWarning, match="head dims"):
        assert torch.equal(replaced(wide, wide, wide), pytorch_sdpa(wide, wide, wide))
    mask, q = torch.ones(4, 9, dtype=torch.bool).tril(5), x[:, :, :4]
    with pytest.warns(UserWarning, match="subclasses"):
        for attend in (pytorch_sdpa, replaced):
            assert_as_pytorch(attend(q, x, x, causal_lower_right(4, 9)), q, x, x, mask)


def test_a_route_keeps_its_options_under_the_replacement(calls, replaced):
    x = torch.randn(1, 2, 9, 16, dtype=BF16)
    with heedful.route_sdpa(accumulate="fp16"):
        replaced(x, x, x)
        pytorch_sdpa(x, x, x)
        torch.nn.MultiheadAttention(16, 2, dtype=BF16)(x[0], x[0], x[0], need_weights=False)
    assert [options["accumulate"] for options in calls] == ["fp16", "fp16", "fp32"]


def test_a_wrapper_that_is_assigned_before_heedful_is_imported():
    script = """
import torch, torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
def attend(*arguments, **options):
    import heedful
    return heedful.scaled_dot_product_attention(*arguments, **options)
x = torch.randn(1, 1, 3, 640)
call = x[:, :, :2], x, x, causal_lower_right(2, 3)
expected = F.scaled_dot_product_attention(*call)
F.scaled_dot_product_attention = attend
assert torch.equal(F.scaled_dot_product_attention(*call), expected)
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)


def test_routes_stay_traceable_if_the_replacement_comes_first():
    script = """
import heedful, torch, torch.nn.functional as F
original = F.scaled_dot_product_attention
heedful.replace_sdpa()
assert original in torch.overrides.get_overridable_functions()[F]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_heedful_imports_pytorch_only_on_demand():
    script = "import heedful, sys; assert not hasattr(heedful, 'other'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
