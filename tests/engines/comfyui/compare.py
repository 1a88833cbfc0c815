"""Runs ComfyUI's sampler on tiny random models on the CPU, with heedful's node and with PyTorch's attention."""

import argparse
import asyncio
import importlib
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from heedful._torch import sdpa

NODE_FILE = "from heedful.integrations.comfyui import *\n"  # as docs/comfyui.md has it
TOLERANCE = 1e-5  # of the relative L2 difference, in FP32
TEXT = 32  # channels of the prompt

FLUX = {
    "image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2, "vec_in_dim": TEXT,
    "context_in_dim": TEXT, "hidden_size": 128, "num_heads": 2, "axes_dim": [16, 24, 24], "theta": 10000,
    "mlp_ratio": 1.0, "depth": 1, "depth_single_blocks": 1, "qkv_bias": True, "guidance_embed": False,
}  # fmt: skip
WAN = {
    "image_model": "wan2.1", "model_type": "t2v", "dim": 128, "num_heads": 2, "ffn_dim": 64, "text_dim": TEXT,
    "num_layers": 2,
}  # fmt: skip
UNET = {
    "image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 64, "context_dim": TEXT,
    "channel_mult": [1], "num_res_blocks": [1], "transformer_depth": [1], "transformer_depth_middle": 1,
    "transformer_depth_output": [1, 1], "use_spatial_transformer": True, "legacy": False,
}  # fmt: skip
# Each has ComfyUI's name for the model, its settings, the latent's shape, and the prompt's extras.
CASES = {
    "Flux": ("Flux", FLUX, (2, 16, 12, 12), {}),
    "Flux with a mask": (
        "Flux", FLUX, (2, 16, 12, 12),
        {"attention_mask": torch.linspace(-3, 3, 43 * 43).cos().view(1, 43, 43), "attention_mask_img_shape": (6, 6)},
    ),
    "Wan 2.1": ("WAN21_T2V", WAN, (2, 16, 3, 8, 8), {}),
    "Stable Diffusion 1.5": ("SD15", UNET, (2, 4, 12, 12), {}),
}  # fmt: skip


def start_comfyui(checkout, folder):
    """Returns ComfyUI's nodes, once it has found heedful's in `folder`, which also takes whatever it writes."""
    (folder / "custom_nodes").mkdir()
    (folder / "custom_nodes/heedful_attention.py").write_text(NODE_FILE)
    sys.path.insert(0, str(checkout))
    sys.argv[1:] = ["--cpu", "--use-pytorch-cross-attention", "--base-directory", str(folder)]
    importlib.import_module("comfy.options").enable_args_parsing()
    nodes = importlib.import_module("nodes")
    importlib.import_module("comfy.utils").set_progress_bar_enabled(False)
    asyncio.run(nodes.init_external_custom_nodes())
    return nodes.NODE_CLASS_MAPPINGS


def random_model(name, settings):
    config = getattr(importlib.import_module("comfy.supported_models"), name)(settings)
    config.set_inference_dtype(torch.float32, None)
    model, cpu = config.get_model({}), torch.device("cpu")
    for weight in model.diffusion_model.parameters():
        weight.data.normal_(std=weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5)
    return importlib.import_module("comfy.model_patcher").ModelPatcher(model, cpu, cpu)


def run(node, **inputs):
    return getattr(node(), node.FUNCTION)(**inputs)[0]


def compare(nodes, name, settings, shape, extras):
    """Yields, for each choice of sums, how many calls heedful got, how many PyTorch had, and the difference."""
    torch.manual_seed(0)
    model = random_model(name, settings)
    prompts = {
        side: [[torch.randn(1, 7, TEXT), {"pooled_output": torch.randn(1, TEXT), **extras}]]
        for side in ("positive", "negative")
    }
    how = {"seed": 1, "steps": 3, "cfg": 2.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}

    def sample(model, owner, function):
        with mock.patch.object(owner, function, wraps=getattr(owner, function)) as counted:
            latent = run(nodes["KSampler"], model=model, latent_image={"samples": torch.zeros(shape)}, **prompts, **how)
        return latent["samples"], counted.call_count

    expected, pytorch_calls = sample(model, torch.nn.functional, "scaled_dot_product_attention")
    for accumulate in ("fp32", "fp16"):
        result, calls = sample(run(nodes["HeedfulAttention"], model=model, accumulate=accumulate), sdpa, "attend")
        yield accumulate, calls, pytorch_calls, float((result - expected).norm() / expected.norm())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the folder that has ComfyUI's main.py")
    checkout = parser.parse_args().checkout.resolve()
    if not (checkout / "comfy").is_dir():
        parser.error(f"{checkout} is no checkout of ComfyUI")
    failures = 0
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        nodes = start_comfyui(checkout, Path(folder))
        for title, case in CASES.items():
            for accumulate, calls, pytorch_calls, difference in compare(nodes, *case):
                passed = calls == pytorch_calls > 0 and difference <= TOLERANCE
                failures += not passed
                print(
                    f"{'ok' if passed else 'WRONG':6}{title}, accumulate={accumulate}:"
                    f" {calls} of {pytorch_calls} calls, relative difference {difference:.1e}"
                )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
