"""Runs a small random video transformer with sliding-tile attention on the CPU, and prints what the mask saves.

Tokens are ordered tile by tile, and each tile of the video sees the nearest 3 x 3 x 3 (Zhang et al., arXiv 2502.04507).
heedful gets a BlockMask, which lists each tile's neighbours; only PyTorch needs a dense mask. The exit status is 1
unless the two agree.

    python examples/sliding_tiles.py [--tiles FRAMES ROWS COLUMNS]
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import heedful

TILE_TOKENS = 4 * 4 * 4
WINDOW_TILES = 3
LAYERS, HEADS, DIM = 2, 4, 64
WIDTH = HEADS * DIM
TOLERANCE = 1e-5

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def neighbours_of_tiles(tiles: list[int]) -> torch.Tensor:
    """`[tile, neighbour]`. At the video's edges the window moves inwards, so every tile sees as many others."""
    neighbours = torch.zeros(1, 1, dtype=torch.int64)
    for count in tiles:
        window = min(WINDOW_TILES, count)
        first = (torch.arange(count) - window // 2).clamp(0, count - window)
        along_axis = first[:, None] + torch.arange(window)
        neighbours = (neighbours[:, None, :, None] * count + along_axis[:, None]).flatten(2).flatten(0, 1)
    return neighbours


def pytorch_attention(neighbours: torch.Tensor) -> Attend:
    visible = torch.zeros(len(neighbours), len(neighbours), dtype=torch.bool).scatter(1, neighbours, True)
    mask = visible.repeat_interleave(TILE_TOKENS, 0).repeat_interleave(TILE_TOKENS, 1)

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        return nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), mask).transpose(1, 2)

    return attend


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor, attend: Attend) -> torch.Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, HEADS, DIM)).unbind(2)
        x = x + self.from_heads(attend(q, k, v).flatten(2))
        return x + self.mlp(x)


@torch.inference_mode()
def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiles", type=int, nargs=3, default=[4, 5, 6], help="along each axis (default: 4 5 6)")
    tiles = parser.parse_args(argv).tiles
    if min(tiles) < 1:
        parser.error("--tiles: each count must be at least 1")

    torch.manual_seed(0)
    neighbours, layers = neighbours_of_tiles(tiles), [Layer() for _ in range(LAYERS)]
    tokens = len(neighbours) * TILE_TOKENS
    mask = heedful.BlockMask.from_indices(neighbours, tokens, tokens, block_size=TILE_TOKENS)
    video = torch.randn(1, tokens, WIDTH)

    def run(name: str, attend: Attend) -> torch.Tensor:
        x, start = video, time.perf_counter()
        for layer in layers:
            x = layer(x, attend)
        print(f"{name}: {time.perf_counter() - start:.2f} s")
        return x

    print(f"{tokens} tokens, of which each sees {neighbours.shape[1] * TILE_TOKENS}")
    expected = run("PyTorch, sliding tiles", pytorch_attention(neighbours))
    run("heedful, no mask", heedful.attention)
    result = run("heedful, sliding tiles", partial(heedful.attention, block_mask=mask))
    error = float((result - expected).norm() / expected.norm())
    print(f"relative error {error:.1e}")
    return 0 if error <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
