"""Runs a small random video transformer with sliding-tile attention on the CPU, and prints what the mask saves.

Tokens are ordered tile by tile, and each tile of the video sees the nearest 3 x 3 x 3 (Zhang et al., arXiv 2502.04507).
The mask is an ordinary boolean tensor, in which heedful finds the blocks to skip. The exit status is 1 unless the
result agrees with PyTorch's attention.

    python examples/sliding_tiles.py [--tiles FRAMES ROWS COLUMNS]
"""

import argparse
import sys
import time
from collections.abc import Callable

import torch
from torch import nn

import heedful

TILE_TOKENS = 4 * 4 * 4
WINDOW_TILES = 3
LAYERS, HEADS, DIM = 2, 4, 64
WIDTH = HEADS * DIM
TOLERANCE = 1e-5

Attend = Callable[..., torch.Tensor]


def sliding_tile_mask(tiles: list[int]) -> torch.Tensor:
    """At the video's edges the window moves inwards, so every tile sees as many others."""
    visible = torch.ones(1, 1, dtype=torch.bool)
    for count in tiles:
        index = torch.arange(count)
        first = (index - WINDOW_TILES // 2).clamp(0, max(count - WINDOW_TILES, 0))[:, None]
        visible = torch.kron(visible, (first <= index) & (index < first + WINDOW_TILES))
    return visible.repeat_interleave(TILE_TOKENS, 0).repeat_interleave(TILE_TOKENS, 1)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor, attend: Attend, mask: torch.Tensor | None) -> torch.Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, HEADS, DIM)).permute(2, 0, 3, 1, 4)
        x = x + self.from_heads(attend(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


@torch.inference_mode()
def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiles", type=int, nargs=3, default=[4, 5, 6], help="along each axis (default: 4 5 6)")
    tiles = parser.parse_args(argv).tiles
    if min(tiles) < 1:
        parser.error("--tiles: each count must be at least 1")

    torch.manual_seed(0)
    mask, layers = sliding_tile_mask(tiles), [Layer() for _ in range(LAYERS)]
    video = torch.randn(1, len(mask), WIDTH)

    def run(name: str, attend: Attend, visible: torch.Tensor | None) -> torch.Tensor:
        x, start = video, time.perf_counter()
        for layer in layers:
            x = layer(x, attend, visible)
        print(f"{name}: {time.perf_counter() - start:.2f} s")
        return x

    print(f"{len(mask)} tokens, of which each sees {int(mask[0].sum())}")
    expected = run("PyTorch, sliding tiles", nn.functional.scaled_dot_product_attention, mask)
    run("heedful, no mask", heedful.scaled_dot_product_attention, None)
    result = run("heedful, sliding tiles", heedful.scaled_dot_product_attention, mask)
    error = float((result - expected).norm() / expected.norm())
    print(f"relative error {error:.1e}")
    return 0 if error <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
