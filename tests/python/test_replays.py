"""Graphs replayed on two streams at once, with ever-changing lengths and lists. `--replays 100000` runs for longer."""

import random

import pytest
import torch

from harness import V3_2, V4, WORKERS, BlockMaskCase, Case, ExtraCacheCase, ListsCase, MlaCase, RangesCase
from harness.memory import bits

SIZES = {"k_form": "paged", "k_tokens": 2048, "causal": True}
MIXED, MIXED_LENS_Q = Case([], heads=8, kv_heads=2, q_form="varlen", q_tokens=600, **SIZES), [0, 1, 1, 3, 70, 150]
TOP_K = ListsCase(256, alike=True, past_only=True, counts=True)
SLOTS = MlaCase([], causal=False, key_lists=ListsCase(256, slots=True, holes=0.1), page_size=64, k_tokens=2048)
STEPS = {
    "decode": (Case([], heads=8, kv_heads=2, **SIZES), [1], 4),
    "mixed": (MIXED, MIXED_LENS_Q, 4),
    "many_heads": (Case([], heads=47, kv_heads=1, **SIZES), [1], 4),
    "mla": (MlaCase([], heads=128, page_size=64, **SIZES), [1], 4),
    "mla_few_heads": (MlaCase([], heads=16, page_size=64, **SIZES), [1], 4),
    "mla_batch": (MlaCase([], heads=128, page_size=64, **SIZES), [1], 20),
    "key_ranges": (MIXED.but(key_ranges=RangesCase(mean_length=200)), MIXED_LENS_Q, 4),
    "block_mask": (MIXED.but(block_mask=BlockMaskCase(axes="bh", lengths=(150, 2048))), MIXED_LENS_Q, 4),
    "key_lists": (MIXED.but(key_lists=TOP_K), MIXED_LENS_Q, 4),
    "lists_of_blocks": (Case([], heads=24, kv_heads=2, key_lists=ListsCase(64, 4, head_axis="h"), **SIZES), [1], 4),
    "sparse_mla": (MlaCase([], key_lists=TOP_K, cache_format=V3_2, page_size=64, **SIZES), [2], 4),
    "two_caches": (SLOTS.but(heads=64, dim=0, cache_format=V4, extra_cache=ExtraCacheCase(ListsCase(50))), [1], 4),
}
VARIANTS = 12


class Replayer:
    """Each variant is held to FP64 once. Results repeat, so a replay must then give the same bits."""

    def __init__(self, backend, case, lens_q, batch, seed):
        self.dice = random.Random(seed)
        self.variants = []
        for variant in range(VARIANTS):
            lengths = [(self.dice.choice(lens_q), int(2 ** self.dice.uniform(0, 11))) for _ in range(batch)]
            call = backend.prepare(case.but(lengths=lengths, seed=seed * VARIANTS + variant))
            call.launch()
            expected = bits(call.out).clone()
            call.verify()
            self.variants.append((self.contents(call), expected))
        self.call = backend.prepare(call.case)
        self.replay = backend.capture(self.call.launch)
        self.stream = torch.cuda.Stream()
        self.wrong = torch.zeros_like(expected, dtype=torch.bool)

    @staticmethod
    def contents(call):
        """The workspace keeps what the replay before left in it."""
        return [buffer for name, buffer in call.memory.buffers.items() if name != "workspace"]

    def step(self):
        contents, expected = self.dice.choice(self.variants)
        with torch.cuda.stream(self.stream):
            torch._foreach_copy_(self.contents(self.call), contents)
            self.replay()
            self.wrong |= bits(self.call.out) != expected


def memory_in_use():
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.memory_allocated(), total - free if WORKERS == 1 else None


@pytest.mark.parametrize("name", STEPS)
def test_replays_on_two_streams(gpu_backend, name, request):
    replayers = [Replayer(gpu_backend, *STEPS[name], seed) for seed in range(2)]
    torch.cuda.synchronize()
    for replayer in replayers:
        replayer.step()
    before = memory_in_use()
    for index in range(request.config.getoption("replays") // len(STEPS) + 1):
        replayers[index % 2].step()
    after = memory_in_use()
    assert not any(replayer.wrong.any() for replayer in replayers)
    assert after == before, "a leak, or another process is using the card"
