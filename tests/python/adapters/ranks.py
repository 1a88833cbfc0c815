"""What each rank checks of heedful.distributed. All draw the same whole problem, and compare with the oracle on it.

torchrun --nproc-per-node=N ranks.py {gloo,nccl} {cpu,cuda}
"""

import datetime
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import heedful
from expectations import assert_attends, ints
from harness import E4M3, FP16, FP32, Backend
from heedful.distributed import gather, ring_attention, shard, sharded_attention, sharded_mla_decode


def check_ring(backend, group, dtype, length, **options):
    random = backend.random()
    q, k, v = (random.normal(2, length, *shape, dtype=dtype) for shape in ((4, 128), (2, 128), (2, 64)))
    parts = (shard(x, group=group) for x in (q, k, v))
    state = ring_attention(*parts, length=length, return_lse=True, group=group, **options)
    assert_attends(*(gather(x, length=length, group=group) for x in state), q, k, v, **options)


def check_balance_and_overlap(backend):
    """Every step after the first computes the same number of scores, and no step waits before it has computed."""
    ranks, chunk, events = dist.get_world_size(), 8, []
    attention, start_transfers = heedful.attention, dist.batch_isend_irecv

    def attend(q, k, v, **options):
        events.append(q.shape[1] * k.shape[1])
        return attention(q, k, v, **options)

    def start(operations):
        transfers = start_transfers(operations)
        events.append("start")
        return [SimpleNamespace(wait=lambda: events.append("wait")), *transfers]

    x = backend.random().normal(1, 2 * chunk, 2, 64, dtype=backend.half)
    with mock.patch.object(heedful, "attention", attend), mock.patch.object(dist, "batch_isend_irecv", start):
        ring_attention(x, x, x, length=2 * chunk * ranks, causal=True)
    *overlapped, last = [4 * chunk**2] + [2 * chunk**2] * (ranks - 1)
    assert events == [*(event for scores in overlapped for event in ("start", scores, "wait")), last]


def draw_caches(backend, ranks, dtype, *shape):
    """Each rank's cache and lengths, and each sequence's keys in order. The first rank has none of sequence 0."""
    caches = backend.random(1).normal(ranks, 2, 80, *shape, dtype=dtype)
    lengths = [[20 * rank % 70, 70 - rank] for rank in range(ranks)]
    return caches, lengths, [torch.cat([caches[r, b, : lengths[r][b]] for r in range(ranks)]) for b in range(2)]


def check_decode(backend, group, dtype):
    rank, ranks, random = dist.get_rank(group), dist.get_world_size(group), backend.random()
    caches, lengths, history = draw_caches(backend, ranks, dtype, 2, 2, 64)
    q, new = random.normal(2, 3, 8, 64, dtype=dtype), random.normal(2, 3, 2, 2, 64, dtype=dtype)
    rules, own = {"causal": True, "softcap": 3.0, "sink_logits": random.uniform(0, 4, 8)}, caches[rank].clone()
    step = {"seqlens_k": ints(backend, lengths[rank]), "append": new.unbind(2), "newest_rank": 0, "group": group}
    step |= {"window": (None, None), "sink_tokens": 0, "align": "end"}
    out, lse = sharded_attention(q, *own.unbind(2), return_lse=True, **step, **rules)
    whole = [torch.cat(pair) for pair in zip(history, new, strict=True)]
    assert_attends(out, lse, q, [x[:, 0] for x in whole], [x[:, 1] for x in whole], **rules)
    assert torch.equal(own, caches[rank]) == (rank != 0)


def check_mla(backend, dtype):
    rank, ranks, random = dist.get_rank(), dist.get_world_size(), backend.random()
    caches, lengths, history = draw_caches(backend, ranks, dtype, 576)
    q, new = random.normal(2, 2, 16, 576, dtype=dtype), random.normal(2, 2, 576, dtype=dtype)
    queries, cache, append = (x.split([512, 64], -1) for x in (q, caches[rank], new))
    out = torch.empty_like(queries[0])
    sharded_mla_decode(*queries, *cache, scale=0.04, seqlens_k=lengths[rank], append=append, out=out)
    whole = [torch.cat(pair)[:, None] for pair in zip(history, new, strict=True)]
    assert_attends(out, None, q, whole, [x[..., :512] for x in whole], scale=0.04, causal=True)


def check_refusals(backend):
    x = backend.random().normal(1, 4, 2, 64, dtype=backend.half)
    with pytest.raises(ValueError, match=r"^q: got 4 tokens"):
        ring_attention(x, x, x, length=1000)
    with pytest.raises(ValueError, match=r"^softcap: "):
        ring_attention(x, x, x, length=4 * dist.get_world_size(), softcap=-1.0)
    with pytest.raises(ValueError, match=r"^window: it depends on positions"):
        sharded_attention(x, x, x, window=(8, 0))
    with pytest.raises(ValueError, match=r"^plan: "):
        sharded_attention(x, x, x, causal=True, plan=heedful.plan(x, x, x, causal=True))
    with pytest.raises(ValueError, match=r"^newest_rank: "):
        sharded_attention(x, x, x, newest_rank=99)


def check_gradients_and_integers(backend):
    x = backend.random().normal(1, 4, 2, 64, dtype=backend.half)
    length, plain = torch.tensor(4 * dist.get_world_size()), {"window": None, "sink_tokens": torch.tensor(0)}
    calls = [
        lambda source: gather(source, length=length),
        lambda source: ring_attention(x, source, x, length=length, causal=True),
        lambda source: sharded_attention(x, x, source, newest_rank=torch.tensor(0), **plain),
        lambda source: sharded_attention(x, x, x, sink_logits=source[0, 0, :, 0]),
    ]
    for call in calls:
        out = call(x.clone().requires_grad_())
        assert torch.equal(out, call(x))
        with pytest.raises(RuntimeError, match="heedful computes no gradients"):
            out.sum().backward()


def stage_transfers_on_the_host():
    """Gloo sends no GPU memory, and NCCL takes no two ranks on one GPU. This lets one GPU run a whole ring."""
    start_transfers = dist.batch_isend_irecv

    def start(operations):
        staged = [dist.P2POp(each.op, each.tensor.cpu(), each.peer, each.group) for each in operations]
        for transfer in start_transfers(staged):
            transfer.wait()
        for operation, copy in zip(operations, staged, strict=True):
            operation.tensor.copy_(copy.tensor)
        return []

    dist.batch_isend_irecv = start


def main(transport, device):
    defaults = [info.name for info in heedful.backends() if info.usable and info.name != "sm100"]
    backend = Backend("cpu" if device == "cpu" else defaults[-1])
    if transport == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    elif backend.is_gpu:
        stage_transfers_on_the_host()
    dist.init_process_group(transport, timeout=datetime.timedelta(minutes=2))
    precise = backend.sized(cpu=FP32, gpu=FP16)

    check_refusals(backend)
    check_gradients_and_integers(backend)
    for causal in (True, False):
        check_ring(backend, None, precise, 192, causal=causal)
        check_ring(
            backend, None, backend.half, 203, causal=causal, softcap=3.0, sink_logits=backend.random().uniform(0, 4, 4)
        )
        check_ring(backend, None, precise, 2, causal=causal, scale=0.05)
    check_ring(backend, None, E4M3, 192, causal=True, k_scale=0.5, v_scale=2.0)
    check_balance_and_overlap(backend)
    for dtype in (precise, backend.half):
        check_decode(backend, None, dtype)
        check_mla(backend, dtype)

    if dist.get_world_size() > 2:
        others = dist.new_group(list(range(1, dist.get_world_size())))
        if dist.get_rank() == 0:
            with pytest.raises(ValueError, match=r"^group: "):
                shard(torch.zeros(1, 8), group=others)
        else:
            check_ring(backend, others, precise, 77, causal=True)
            check_decode(backend, others, precise)
    heedful.check_errors()
    dist.barrier()
    dist.destroy_process_group()
    print("all checks passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
