"""Models for the engines to serve, and what transformers' eager attention makes of them."""

import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 512

# The weights are large, and the windows and caps small, so that a wrong option moves the log-probabilities.
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 256, "num_hidden_layers": 4, "initializer_range": 0.06}
_DECODER = _COMMON | {"intermediate_size": 256, "max_position_embeddings": 1024, "num_attention_heads": 4}
_GROUPED = _DECODER | {"num_key_value_heads": 2, "head_dim": 64}
_LATENT = _DECODER | {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 64,
    "first_k_dense_replace": 4,
}
TINY = {
    "llama": lambda: transformers.LlamaConfig(**_GROUPED),
    "gemma": lambda: transformers.Gemma2Config(
        **_GROUPED, sliding_window=24, attn_logit_softcapping=2.0, query_pre_attn_scalar=16
    ),
    "gpt-oss": lambda: transformers.GptOssConfig(
        **_GROUPED, sliding_window=24, num_local_experts=2, num_experts_per_tok=2
    ),
    "bloom": lambda: transformers.BloomConfig(**_COMMON, n_head=4),
    "deepseek": lambda: transformers.DeepseekV3Config(**_LATENT),
    "deepseek-sparse": lambda: transformers.DeepseekV32Config(**_LATENT, index_topk=32, index_n_heads=32),
}


def save_tiny(name, folder, **changes):
    """Returns a random FP32 model whose weights BF16 holds exactly, and saves it in `folder`."""
    torch.manual_seed(0)
    config = TINY[name]()
    config.update(changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    for weight_name, weight in model.named_parameters():
        if weight_name.endswith("sinks"):
            weight.data.uniform_(1, 4)
        weight.data = weight.data.bfloat16().float()
    model.save_pretrained(folder)
    return model.eval()


def random_prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


@torch.no_grad()
def log_probabilities(model, prompt, generated):
    """`[len(generated), vocabulary]`: what the model expects at each generated token."""
    return model(torch.tensor([prompt + generated])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
