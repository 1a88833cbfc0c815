"""The ComfyUI node, without ComfyUI. tests/engines/comfyui runs it in the real sampler."""

import copy
import warnings

import pytest
import torch

from expectations import assert_attends, goes_to_pytorch
from harness import BF16, FP32
from heedful._torch import direct
from heedful.integrations import comfyui

Node = comfyui.NODE_CLASS_MAPPINGS["HeedfulAttention"]
OVERRIDE = "optimized_attention_override"


class Model:
    """As much of a model as the node uses."""

    def __init__(self, **options):
        self.model_options, self.wrappers = {"transformer_options": options}, {}

    def clone(self):
        return copy.deepcopy(self)

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.setdefault((kind, key), []).append(wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def attention(self, *args, **kwargs):
        options = self.model_options["transformer_options"]
        return options[OVERRIDE](comfyuis_own, *args, transformer_options=options, _inside_attn_wrapper=True, **kwargs)

    def sample(self, sampler):
        (wrapper,) = self.wrappers["outer_sample", "heedful"]
        return wrapper(sampler)


def comfyuis_own(*args, **kwargs):
    return args, kwargs


def patched(model=None, accumulate="fp32"):
    """Later nodes clone the model again."""
    (result,) = getattr(Node(), Node.FUNCTION)(model=model or Model(), accumulate=accumulate)
    return result.clone()


@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_each_layout(backend, calls, monkeypatch, kv_heads, skip_reshape, skip_output_reshape, general):
    if general:
        monkeypatch.setattr(direct, "attempt", lambda *_: None)
    else:
        monkeypatch.delattr(comfyui.sdpa, "attend")
    random = backend.random()
    q, (k, v) = (
        random.normal(2, 33, 4, 64, dtype=backend.half),
        random.normal(2, 2, 70, kv_heads, 64, dtype=backend.half),
    )
    given = [x.transpose(1, 2) if skip_reshape else x.flatten(2) for x in (q, k, v)]
    options = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape, "enable_gqa": kv_heads < 4}
    out = patched().attention(*given, 4, scale=0.1, **options)
    assert out.shape == ((2, 4, 33, 64) if skip_output_reshape else (2, 33, 256))
    assert_attends(out.transpose(1, 2) if skip_output_reshape else out.view(q.shape), None, q, k, v, scale=0.1)
    assert len(calls) == 1


def test_joining_the_heads_copies_nothing():
    q = torch.randn(1, 2, 9, 16)
    assert patched().attention(q, q, q, 2, skip_reshape=True)._base.shape == (1, 9, 2, 16)


@pytest.mark.parametrize("kind", [torch.bool, FP32], ids=str)
@pytest.mark.parametrize("shape", [(9, 9), (2, 9, 9), (2, 1, 9), (1, 2, 9, 9)])
def test_a_mask_of_three_axes_begins_with_the_batch(calls, shape, kind):
    torch.manual_seed(0)
    (q, k, v), mask = torch.randn(3, 2, 2, 9, 16), torch.randn(shape)
    mask = mask > -0.5 if kind == torch.bool else mask
    full = mask.view(2, 1, -1, 9) if len(shape) == 3 else mask
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, full)
    torch.testing.assert_close(patched().attention(q, k, v, 2, mask, None, True, True), expected)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("dim", "options", "sums"),
    [
        (64, {}, "fp16"),
        (160, {}, "fp32"),
        (64, {"attn_precision": FP32}, "fp32"),
        (64, {"low_precision_attention": False}, "fp32"),
    ],
)
def test_fp16_sums_go_to_the_layers_that_allow_them(calls, dim, options, sums):
    patched(accumulate="fp16").attention(*torch.randn(3, 1, 9, 2 * dim, dtype=BF16), heads=2, **options)
    assert [call["accumulate"] for call in calls] == [sums]


@pytest.mark.parametrize(
    ("dtype", "options", "reason"),
    [(torch.float64, {}, "torch.float64"), (FP32, {"novel": 1}, "the argument novel")],
    ids=str,
)
def test_comfyui_computes_what_heedful_cannot(calls, dtype, options, reason):
    q = torch.randn(1, 9, 32, dtype=dtype)
    with goes_to_pytorch(calls, reason):
        for _ in range(2):
            args, kwargs = patched().attention(q, q, q, heads=2, **options)
    assert [each is q for each in args] == [True] * 3
    assert kwargs.keys() == {"heads", "transformer_options", "_inside_attn_wrapper", *options}


def test_the_nodes_input_is_left_alone():
    model = Model()
    patched(model)
    assert vars(model) == vars(Model())


def test_the_choices_are_valid_and_begin_with_the_exact_one():
    choices, _ = Node.INPUT_TYPES()["required"]["accumulate"]
    assert choices == ["fp32", "fp16"]
    with pytest.raises(ValueError, match=r"^accumulate: got 'int8'"):
        patched(accumulate="int8")


def test_replacing_another_nodes_attention_warns():
    with pytest.warns(UserWarning, match="an earlier node"):
        patched(Model(**{OVERRIDE: comfyuis_own}))


@pytest.mark.parametrize("compiled", [False, True])
def test_each_sampling_that_never_reaches_heedful_warns(compiled):
    q = torch.randn(1, 9, 32)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "heedful")
        model = patched(patched(accumulate="fp16"))
        attention = torch.compile(model.attention, fullgraph=True, backend="aot_eager") if compiled else model.attention
        for _ in range(2):
            out = model.sample(lambda: attention(q, q, q, 2))
    assert_attends(out.view(1, 9, 2, 16), None, *[q.view(1, 9, 2, 16)] * 3)
    with pytest.warns(UserWarning, match="heedful was not used"):
        assert model.sample(lambda: "latent") == "latent"
