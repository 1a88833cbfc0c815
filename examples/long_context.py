"""Prefills a context that is divided among several processes, then decodes a token over their parts of the cache.

    torchrun --standalone --nproc-per-node 2 examples/long_context.py

With GPUs, each process takes one. The results are compared with one process's attention over the whole context.
"""

import os
import sys

import torch
import torch.distributed as dist

import heedful
from heedful.distributed import gather, ring_attention, shard, sharded_attention

LENGTH, HEADS, KV_HEADS, DIM = 2001, 8, 2, 128
TOLERANCE = 1.2e-3  # each side may err by 6e-4 in FP16


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")

    # A real model shards its tokens and their positions once, and projects only its own to Q, K and V.
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(1, LENGTH + 1, heads, DIM).to(device, torch.float16) for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    own_q, own_k, own_v = (shard(x[:, :LENGTH]) for x in (q, k, v))
    prefilled = ring_attention(own_q, own_k, own_v, length=LENGTH, causal=True)

    # Each rank's keys become its cache, with room for the next token, which the last rank stores.
    k_cache, v_cache = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 1)) for x in (own_k, own_v))
    new = (k[:, LENGTH:], v[:, LENGTH:])
    decoded = sharded_attention(q[:, LENGTH:], k_cache, v_cache, seqlens_k=own_k.shape[1], append=new)

    expected = heedful.attention(q, k, v, causal=True).float()
    pairs = (gather(prefilled, length=LENGTH), expected[:, :LENGTH]), (decoded, expected[:, LENGTH:])
    errors = [float((ours - whole).norm() / whole.norm()) for ours, whole in pairs]
    if dist.get_rank() == 0:
        print(
            f"{dist.get_world_size()} ranks on {device}: prefill differs by {errors[0]:.1e}, decode by {errors[1]:.1e}"
        )
    dist.destroy_process_group()
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
