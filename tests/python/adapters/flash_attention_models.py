"""Run with a device and names for `attn_implementation`. Each must reach heedful, and agree with "eager"."""

import sys
from unittest import mock

import torch
import transformers

import heedful
from expectations import assert_as_close_as_the_default

SETTINGS = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
# Large weights, a short window and a low cap make each option show in the logits.
SETTINGS |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.12}
SETTINGS |= {"sliding_window": 8, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 32}


@torch.no_grad()
def logits(device, attention, dtype):
    """Of a full batch, a padded one, and a step of decoding after each."""
    torch.manual_seed(0)
    config = transformers.Gemma2Config(**SETTINGS)
    model = (
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device, dtype).eval()
    )
    tokens, results = torch.randint(3, 96, (2, 21)).to(device), []
    for padding in (0, 6):
        mask = torch.ones_like(tokens)
        mask[1, :padding] = 0
        prompt = model(tokens[:, :-1], attention_mask=mask[:, :-1])
        step = model(tokens[:, -1:], attention_mask=mask, past_key_values=prompt.past_key_values)
        results += [prompt.logits[mask[:, :-1].bool()], step.logits]
    return results


def main(device, *implementations):
    if device == "cpu":  # transformers offers FlashAttention only beside a GPU.
        mock.patch("transformers.utils.import_utils.is_torch_cuda_available", lambda: True).start()
    references = logits(device, "eager", torch.float16), logits(device, "eager", torch.float32)
    for implementation in implementations:
        with mock.patch("heedful.attention", wraps=heedful.attention) as attention:
            results = logits(device, implementation, torch.float16)
        assert attention.call_count == len(results) * SETTINGS["num_hidden_layers"]
        for compared in zip(results, *references, strict=True):
            assert_as_close_as_the_default(*compared)


if __name__ == "__main__":
    main(*sys.argv[1:])
