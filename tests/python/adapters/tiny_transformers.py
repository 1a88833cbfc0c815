"""Small transformers models with random weights. Importing this skips a test file if transformers is missing."""

import pytest
import torch

from expectations import assert_as_close_as_the_default
from harness import FP32

transformers = pytest.importorskip("transformers")
integration = pytest.importorskip("heedful.integrations.transformers")

VOCABULARY = 96
# Large weights make the softmax uneven, so that a wrong mask or a dropped option shows.
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "initializer_range": 0.12, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {**SMALL, "num_key_value_heads": 2, "head_dim": 64}
# Each token goes to every expert, since rounding could otherwise change the choice.
DECODERS = {
    "llama": GROUPED,
    "gemma2": {**GROUPED, "sliding_window": 8, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 32},
    "gpt_oss": {**GROUPED, "sliding_window": 23, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **SMALL,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "first_k_dense_replace": 1,
    }
    | {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 32},
}


def build(backend, kind, settings, attention, dtype=FP32, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = auto.from_config(config, attn_implementation=attention, experts_implementation="eager")
    return model.to(backend.device, dtype).eval()


def assert_as_eager(backend, dtype, kind, settings, run, reference="eager", **how):
    choices = ("heedful", dtype), (reference, dtype), (reference, FP32)
    assert_as_close_as_the_default(*(run(build(backend, kind, settings, *choice, **how)) for choice in choices))


def assert_no_mask(calls):
    assert calls
    assert all(call.get("mask") is None and call.get("bias") is None for call in calls)
