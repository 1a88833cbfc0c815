"""A DeepSeek-V3-shaped attention layer with random weights, decoded from its latent cache.

The model defines each head's key and value as projections of one 512-wide latent per token. Decoding need not expand
them: the key's projection is absorbed into the query, and the value's is applied to the output. Each step is then one
`mla_decode` call, which also rotates and appends. The result is checked against the layer with K and V expanded.

    python examples/mla_layer.py [--device cpu]
"""

import argparse
import math
import sys

import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention

import heedful

HEADS, Q_RANK, LATENT, ROPE, HEAD_DIM = 128, 1536, 512, 64, 128
WIDTH = 256  # 7168 in the model; attention never sees it
SCALE = (HEAD_DIM + ROPE) ** -0.5  # that of the expanded heads
BATCH, PAGE_SIZE = 2, 16
STEPS = (14, 1, 1, 2, 1)  # new tokens of each sequence: a prompt, then decodes, one of them speculative
LENGTH = sum(STEPS)
TOLERANCE = 2e-3  # on a token's output, with FP16 queries and cache


class Layer:
    def __init__(self, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)

        def weights(inputs: int, *outputs: int) -> torch.Tensor:
            return (torch.randn(inputs, *outputs, generator=generator) / math.sqrt(inputs)).to(device)

        self.q_down, self.q_up = weights(WIDTH, Q_RANK), weights(Q_RANK, HEADS * (HEAD_DIM + ROPE))
        self.kv_down = weights(WIDTH, LATENT + ROPE)
        self.k_up, self.v_up = weights(LATENT, HEADS, HEAD_DIM), weights(LATENT, HEADS, HEAD_DIM)
        self.from_heads = weights(HEADS * HEAD_DIM, WIDTH)
        angles = torch.arange(LENGTH)[:, None] * 10000.0 ** (-torch.arange(0, ROPE, 2) / ROPE)
        self.cos, self.sin = angles.cos().to(device), angles.sin().to(device)

    def project(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Each head's query in two parts, and each token's latent and rope key. Nothing is rotated yet."""
        q = (rms_norm(x @ self.q_down, [Q_RANK]) @ self.q_up).unflatten(-1, (HEADS, -1))
        latent, k_rope = (x @ self.kv_down).split([LATENT, ROPE], -1)
        return *q.split([HEAD_DIM, ROPE], -1), rms_norm(latent, [LATENT]), k_rope

    def expanded(self, x: torch.Tensor) -> torch.Tensor:
        """Whole sequences by the layer's definition, in plain PyTorch."""

        def rotate(rope: torch.Tensor) -> torch.Tensor:
            pairs = torch.complex(rope[..., 0::2], rope[..., 1::2])
            return torch.view_as_real(pairs * torch.complex(self.cos, self.sin)[:, None]).flatten(-2)

        q_plain, q_rope, latent, k_rope = self.project(x)
        k_plain, v = (torch.einsum("btl,lhd->bthd", latent, up) for up in (self.k_up, self.v_up))
        q = torch.cat([q_plain, rotate(q_rope)], -1)
        k = torch.cat([k_plain, rotate(k_rope[:, :, None]).expand_as(q_rope)], -1)
        out = scaled_dot_product_attention(*(part.transpose(1, 2) for part in (q, k, v)), is_causal=True, scale=SCALE)
        return out.transpose(1, 2).flatten(-2) @ self.from_heads

    def absorbed(
        self, x: torch.Tensor, cache: torch.Tensor, page_table: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        """The next tokens of sequences that have `lengths` tokens in the cache."""
        q_plain, q_rope, latent, k_rope = self.project(x)
        q_latent = torch.einsum("bthd,lhd->bthl", q_plain, self.k_up)
        out_latent = heedful.mla_decode(
            q_latent.half().contiguous(),
            q_rope.half(),
            *cache.split([LATENT, ROPE], -1),
            scale=SCALE,
            page_table=page_table,
            seqlens_k=lengths,
            append=(latent.half(), k_rope.half()),
            rotary=heedful.Rotary(self.cos, self.sin, interleaved=True),
        )
        return torch.einsum("bthl,lhd->bthd", out_latent.float(), self.v_up).flatten(-2) @ self.from_heads


def decode(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    pages = BATCH * math.ceil(LENGTH / PAGE_SIZE)
    cache = torch.empty(pages, PAGE_SIZE, LATENT + ROPE, dtype=torch.float16, device=x.device)
    page_table = torch.randperm(pages, dtype=torch.int32, device=x.device).view(BATCH, -1)
    lengths = torch.zeros(BATCH, dtype=torch.int32, device=x.device)
    outs = []
    for tokens in x.split(STEPS, 1):
        outs.append(layer.absorbed(tokens, cache, page_table, lengths))
        lengths += tokens.shape[1]
    heedful.check_errors()
    return torch.cat(outs, 1)


def main(words: list[str] | None = None) -> int:
    has_gpu = torch.cuda.is_available() and any(info.usable and info.device == "cuda" for info in heedful.backends())
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", type=torch.device, default="cuda" if has_gpu else "cpu")
    device = parser.parse_args(words).device

    layer = Layer(device)
    x = torch.randn(BATCH, LENGTH, WIDTH, generator=torch.Generator().manual_seed(1)).to(device)
    expected = layer.expanded(x)
    error = float(((decode(layer, x) - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    print(f"A token takes {LATENT + ROPE} numbers in the cache; expanded, {HEADS * (2 * HEAD_DIM + ROPE)}.")
    print(
        f"On {device}, the worst token differs from the expanded layer's by {error:.1e}; the limit is {TOLERANCE:.0e}."
    )
    return 0 if error <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
