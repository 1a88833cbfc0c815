"""Small diffusion models with random weights give what their default attention gives."""

import concurrent.futures
import copy
import pickle

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

import heedful
from expectations import assert_as_close_as_the_default, goes_to_pytorch
from heedful.integrations.diffusers import disable, enable

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("error:heedful")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def flux():
    torch.manual_seed(0)
    return diffusers.FluxTransformer2DModel(
        in_channels=8, num_layers=1, num_single_layers=1, attention_head_dim=64, num_attention_heads=2,
        joint_attention_dim=32, pooled_projection_dim=16, axes_dims_rope=(16, 24, 24),
    ).eval()  # fmt: skip


def run_flux(backend, model):
    random = backend.random()
    return model(
        hidden_states=random.normal(2, 70, 8, dtype=model.dtype),
        encoder_hidden_states=random.normal(2, 9, 32, dtype=model.dtype),
        pooled_projections=random.normal(2, 16, dtype=model.dtype),
        timestep=torch.full((2,), 0.5, device=backend.device),
        img_ids=random.integers(0, 16, 70, 3).float(),
        txt_ids=torch.zeros(9, 3, device=backend.device),
    ).sample


def unet(**settings):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    return diffusers.UNet2DModel(sample_size=8, layers_per_block=1, **blocks, **settings).eval()


def test_flux(backend, dtype, calls):
    model = flux().to(backend.device)
    exact = run_flux(backend, model)
    default = run_flux(backend, model.to(dtype))
    enable(model)
    assert_as_close_as_the_default(run_flux(backend, model), default, exact)
    assert len(calls) == 2
    disable(model)
    assert torch.equal(run_flux(backend, model), default)
    assert len(calls) == 2


def test_a_pipeline(calls):
    def sample():
        return torch.from_numpy(
            pipeline(num_inference_steps=2, generator=torch.manual_seed(0), output_type="np").images
        )

    pipeline = diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler())
    default = sample()
    enable(pipeline)
    enable(pipeline)
    assert_as_close_as_the_default(sample(), default, default)
    assert len(calls) == 4


def test_flux_with_fp16_sums(backend, calls):
    model = flux().to(backend.device)
    exact = run_flux(backend, model)
    default = run_flux(backend, model.half())
    enable(model, accumulate="fp16")
    assert_as_close_as_the_default(run_flux(backend, model), default, exact)
    assert [options["accumulate"] for options in calls] == ["fp16"] * 2


def test_wide_heads_keep_fp32_sums(calls):
    layer = diffusers.models.attention_processor.Attention(8, heads=1, dim_head=512)
    enable(layer, accumulate="fp16")
    layer(torch.zeros(1, 5, 8))
    assert [options["accumulate"] for options in calls] == ["fp32"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_a_model_of_its_own(cpu_backend, calls, clone):
    model = flux()
    enable(model)
    duplicate = clone(model)
    disable(model)
    run_flux(cpu_backend, duplicate)
    assert len(calls) == 2


def test_a_cache_comes_and_goes(cpu_backend, calls):
    model = flux()
    model.enable_cache(diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500))
    enable(model)
    with model.cache_context("cond"):
        for _ in range(2):  # the second step comes from the cache, which is no cause for a warning
            run_flux(cpu_backend, model)
    assert len(calls) == 2
    model.disable_cache()
    run_flux(cpu_backend, model)
    assert len(calls) == 4


def test_a_layer_without_a_processor(cpu_backend, calls):
    model = diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    latents = cpu_backend.random().normal(1, 4, 1, 2, 2)
    default = model.decode(latents).sample
    enable(model)
    assert_as_close_as_the_default(model.decode(latents).sample, default, default)
    assert len(calls) == 1


def test_flux_compiles_to_one_graph(cpu_backend):
    def keep(graph, _):
        graphs.append(graph.code)
        return graph

    model, graphs = flux(), []
    enable(model)
    expected = run_flux(cpu_backend, model)
    model.compile(fullgraph=True, backend=keep)
    assert torch.equal(run_flux(cpu_backend, model), expected)
    assert [code.count("torch.ops.heedful.attention(") for code in graphs] == [2]


def test_a_processor_that_bypasses_heedful_is_reported():
    model = unet()
    enable(model)
    model.mid_block.attentions[0].set_processor(diffusers.models.attention_processor.AttnProcessor())
    with pytest.warns(UserWarning, match="not used by AttnProcessor,"):
        model(torch.zeros(1, 3, 8, 8), 0)


def test_with_gradients_left_on_only_the_backward_pass_raises(backend, calls):
    model = flux().to(backend.device, backend.half)
    enable(model)
    expected = run_flux(backend, model)
    with torch.enable_grad():
        result = run_flux(backend, model)
    assert torch.equal(result, expected)
    assert len(calls) == 4
    with pytest.raises(RuntimeError, match="heedful computes no gradients"):
        result.backward(expected)


def test_training_goes_to_pytorch(backend, calls):
    def gradients():
        with torch.enable_grad():
            found = torch.autograd.grad(run_flux(backend, model).square().sum(), list(model.parameters()))
        return torch.cat([each.flatten() for each in found])

    model = flux().to(backend.device).train()
    default = gradients()
    enable(model)
    with goes_to_pytorch(calls, "training mode"):
        assert_as_close_as_the_default(gradients(), default, default)


def test_dropout_goes_to_pytorch(cpu_backend, calls):
    class Layer(torch.nn.Module):
        def forward(self, x):
            torch.manual_seed(0)
            return torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    layer, x = Layer(), cpu_backend.random().normal(2, 2, 9, 16)
    default = layer(x)
    enable(layer)
    with goes_to_pytorch(calls, "dropout"):
        assert torch.equal(layer(x), default)


def test_fp32_on_a_gpu_goes_to_pytorch(gpu_backend, calls):
    model = flux().to(gpu_backend.device)
    default = run_flux(gpu_backend, model)
    enable(model)
    with goes_to_pytorch(calls, "FP32 on a GPU"):
        assert torch.equal(run_flux(gpu_backend, model), default)


class Probe(torch.nn.Module):
    """Calls SDPA by its name, then `also`, and notes whether a mode was watching."""

    def __init__(self, also=lambda x: None):
        super().__init__()
        self.also, self.watched = also, []

    def forward(self, x):
        self.watched.append(torch._C._len_torch_function_stack() > 0)
        out = torch.nn.functional.scaled_dot_product_attention(x, x, x)
        self.also(x)
        return out


def probe(steps, *also):
    layer = Probe(*also)
    enable(layer)
    for _ in range(steps):
        layer(torch.ones(1, 2, 3, 16))
    return layer


def test_only_the_first_call_pays_for_a_mode(calls):
    assert probe(3).watched == [True, False, False]
    assert len(calls) == 3
    assert torch.nn.functional.scaled_dot_product_attention is pytorch_sdpa


def test_an_earlier_reference_to_sdpa_keeps_the_mode(calls):
    assert probe(3, lambda x: pytorch_sdpa(x, x, x)).watched == [True] * 3
    assert len(calls) == 6


def test_other_threads_keep_pytorchs_function(calls):
    def attend(x):
        attention, q = torch.nn.functional.scaled_dot_product_attention, x[:, :, :2]
        torch.testing.assert_close(attention(q, x, x, causal_lower_right(2, 3)), q)

    with concurrent.futures.ThreadPoolExecutor() as other:
        assert probe(2, lambda x: other.submit(attend, x).result()).watched == [True, False]
    assert len(calls) == 2


def test_an_interrupt_leaves_pytorchs_function_in_place():
    def interrupt(_):
        raise KeyboardInterrupt

    layer = probe(1)
    layer.also = interrupt
    with pytest.raises(KeyboardInterrupt):
        layer(torch.ones(1, 2, 3, 16))
    assert torch.nn.functional.scaled_dot_product_attention is pytorch_sdpa


def test_sdpa_can_be_replaced_and_restored_while_a_layer_runs():
    probe(2, lambda _: heedful.replace_sdpa())
    assert torch.nn.functional.scaled_dot_product_attention is heedful.scaled_dot_product_attention
    probe(2, lambda _: heedful.restore_sdpa())
    assert torch.nn.functional.scaled_dot_product_attention is pytorch_sdpa


def test_a_function_of_the_users_is_still_called(calls, monkeypatch):
    def wrapper(*operands):
        seen.append(len(calls))
        return pytorch_sdpa(*operands)

    layer, seen = probe(2), []
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", wrapper)
    layer(torch.ones(1, 2, 3, 16))
    assert (seen, len(calls)) == ([2], 3)


def test_a_layer_can_be_compiled_after_it_has_run(calls):
    layer, x = diffusers.models.attention_processor.Attention(8, heads=1, dim_head=16), torch.ones(1, 5, 8)
    enable(layer)
    expected = layer(x)
    layer.compile(fullgraph=True, backend="eager")
    assert torch.equal(layer(x), expected)
    assert len(calls) == 2


def test_a_compiled_layer_that_bypasses_heedful_is_reported():
    layer = diffusers.models.attention_processor.Attention(8, heads=1, dim_head=16)
    layer.set_processor(diffusers.models.attention_processor.AttnProcessor())
    enable(layer)
    layer.compile(fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="not used by AttnProcessor,"):
        layer(torch.ones(1, 5, 8))


def test_a_graph_may_break_inside_a_layer(calls):
    layer = probe(1, lambda _: torch._dynamo.graph_break())
    compiled = torch.compile(lambda x: layer(x + 1), backend="eager")
    for _ in range(3):
        compiled(torch.ones(1, 2, 3, 16))
    assert len(calls) == 4
    assert torch.nn.functional.scaled_dot_product_attention is pytorch_sdpa


def test_a_processor_that_stops_calling_sdpa_is_reported():
    layer, x = diffusers.models.attention_processor.Attention(8, heads=1, dim_head=16), torch.ones(1, 5, 8)
    enable(layer)
    layer(x)
    layer.set_processor(diffusers.models.attention_processor.AttnProcessor())
    with pytest.warns(UserWarning, match="not used by AttnProcessor,"):
        layer(x)


def test_refusals():
    with pytest.raises(TypeError, match=r"^target: got a Linear"):
        enable(torch.nn.Linear(2, 2))
    model = flux()
    with pytest.raises(ValueError, match=r"^accumulate: got 'bf16'"):
        enable(model, accumulate="bf16")
