"""The steps that random cases are drawn in. Each gives some fields of a case, and keeps it valid."""

import random

from .case import BF16, E4M3, E5M2, FP16, FP32, Case, MlaCase, RotaryCase

TILE_WIDTHS = (16, 64, 80, 128, 176, 192, 256)
TILE_DIMS = ((64, 64), (128, 128), (192, 128), (256, 256))
HEAD_COUNTS = ((1, 1), (2, 2), (3, 3), (4, 2), (4, 1), (6, 2), (5, 1), (7, 1), (8, 1), (16, 2), (18, 1))
MLA_HEADS = (1, 3, 8, 16, 16, 20, 32, 64, 128, 130)
MLA_DIMS = ((512, 64), (512, 64), (256, 64), (256, 32))  # latent, rope


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def maybe(self, probability, *choices):
        return self.choice(choices) if self.chance(probability) else None

    def length(self, max_len):
        """Often tiny or next to a tile's edge."""
        edge = self.choice(TILE_WIDTHS) * self.randint(1, 3) + self.randint(-1, 1)
        anything = self.randint(1, max_len)
        return self.choices([0, self.randint(1, 8), edge if edge <= max_len else anything, anything], [1, 3, 6, 8])[0]

    def apply(self, case, *steps):
        for step in steps:
            case = case.but(**step(self, case))
        return case


def mla_options(dice, backend):
    max_len = backend.sized(cpu=300, gpu=3000)
    usual_len_q = dice.choice([1, 1, 1, 2, 3, 4])
    choices_q = [usual_len_q] if dice.chance(0.6) else [0, 1, 1, 2, 5, 9]
    dim_v, dim = dice.choice(MLA_DIMS) if dice.chance(0.8) else (16 * dice.randint(1, 32), 16 * dice.randint(1, 4))
    return MlaCase(
        [(dice.choice(choices_q), dice.length(max_len)) for _ in range(dice.choice([1, 1, 2, 3, 5]))],
        heads=dice.choice(MLA_HEADS),
        dim=dim,
        dim_v=dim_v,
        scale=dice.maybe(0.2, 0.0, 0.03, -0.03),
        causal=dice.chance(0.8),
        dtype=dice.choice([BF16, FP16] if backend.is_gpu else [BF16, FP16, FP32]),
        strides=dice.choice(["dense", "fused", "fused", "transposed", "outer_last", "padded"]),
        out_strides=dice.choice(["dense", "dense", "transposed", "padded"]),
        batch_invariant=dice.chance(0.1),
        sm_margin=dice.choice([0, 0, 0, 8, 100]),
    )


def mla_scales(dice, case):
    if not dice.chance(0.7 if case.cache_type.itemsize == 1 else 0.15):
        return {}
    return {
        "q_scale": dice.maybe(0.7, 0.75, "", "b"),
        "kv_scale": dice.maybe(0.7, 0.75, ""),
        "out_scale": dice.maybe(0.4, 3.0, ""),
    }


def mla_layout(dice, case):
    return layout(dice, case, k_forms=("batched", "paged", "paged"))


def basic_options(dice, backend):
    max_len = backend.sized(cpu=300, gpu=800)
    lengths = [(dice.length(max_len), dice.length(max_len)) for _ in range(dice.choice([1, 1, 2, 3, 5]))]
    heads, kv_heads = dice.choice(HEAD_COUNTS)
    dim, dim_v = dice.choice(TILE_DIMS) if dice.chance(0.6) else (16 * dice.randint(1, 16) for _ in "kv")
    return Case(
        [(len_k, len_k) for _, len_k in lengths] if dice.chance(0.25) else lengths,
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        dim_v=dim_v,
        dtype=dice.choice([BF16, FP16] if backend.is_gpu else [BF16, FP16, FP32]),
        scale=dice.maybe(0.2, 0.0, 0.05, -0.05),
        causal=dice.chance(0.5),
        align=dice.choice(["end", "end", "start"]),
        window=(dice.maybe(0.35, dice.length(max_len)), dice.maybe(0.2, dice.length(max_len))),
        softcap=dice.maybe(0.2, 1.5, 30.0),
        strides=dice.choice(["dense", "dense", "transposed", "outer_last", "padded", "fused"]),
        out_strides=dice.choice(["dense", "dense", "transposed", "padded"]),
        batch_invariant=dice.chance(0.1),
        sm_margin=dice.choice([0, 0, 0, 8, 100]),
    )


def wide_heads(dice, _case):
    return (
        dict(zip(("dim", "dim_v"), dice.choice([(512, 512), (320, 320), (64, 400)]), strict=True))
        if dice.chance(0.06)
        else {}
    )


def decodes(dice, case):
    share = dice.choice([0, 0.5, 1])
    decodes = [(dice.choice([1, 1, 1, 2, 5]), dice.length(3000)) for _ in case.lengths]
    return {"lengths": [new if dice.chance(share) else old for new, old in zip(decodes, case.lengths, strict=True)]}


def long_caches(dice, case):
    heads, kv_heads = dice.choice(HEAD_COUNTS[:5])
    long_caches = [(dice.randint(65, 200), dice.randint(700, 5000)) for _ in case.lengths]
    others = [new if dice.chance(0.3) else old for new, old in zip(long_caches[1:], case.lengths[1:], strict=True)]
    window = (dice.maybe(0.3, dice.length(4000)), case.window[1])
    return {
        "lengths": [long_caches[0], *others],
        "heads": heads,
        "kv_heads": kv_heads,
        "align": "end",
        "window": window,
    }


def many_rows(dice, case):
    group, len_q = dice.choice([(16, 1), (32, 1), (47, 1), (48, 1), (71, 1), (128, 1), (4, 8), (8, 4), (8, 8), (6, 5)])
    kv_heads = dice.choice([1, 1, 2])
    lengths = [(len_q if dice.chance(0.9) else len_q // 2, dice.length(5000)) for _ in case.lengths]
    return {"lengths": lengths, "heads": group * kv_heads, "kv_heads": kv_heads, "align": "end"}


def sharers(dice, case):
    """Most cases keep no option that hides the first keys."""
    choices_q = dice.choice([[1], [1], [3], [0, 1, 1, 1, 2, 5, 70]])
    lengths = [
        (dice.choice(choices_q), dice.randint(dice.choice([1, 500, 500]), 1200)) for _ in range(dice.randint(2, 12))
    ]
    unbounded = {"window": Case.window, "align": Case.align} if dice.chance(0.7) else {}
    return {"lengths": lengths, "heads": min(case.heads, 20)} | unbounded


def paged_layout(dice, case):
    leftpad = dice.maybe(0.2, [dice.choice([0, 0, dice.length(200)]) for _ in case.lengths])
    return layout(dice, case, k_forms=("paged",)) | {"leftpad": leftpad}


def prefix_tree(dice, case):
    filled = [
        (pad + keys - new) // case.page_size
        for pad, keys, new in zip(case.leftpads, case.lens_k, case.lens_new, strict=True)
    ]
    groups = []

    def grow(sequences, pages):
        for group in range(count := dice.randint(1, 3)):
            sharers = [each for each in sequences[group::count] if filled[each] > pages and dice.chance(0.9)]
            if len(sharers) > 1:
                most = min(filled[each] for each in sharers)
                groups.append((sharers, dice.choice([most, dice.randint(pages + 1, most)])))
                grow(sharers, groups[-1][1])

    grow(dice.sample(range(case.batch), case.batch), 0)
    return {"shared_pages": groups}


def long_rows(dice, case):
    lengths = [(dice.choice([len_q, len_q, 1, 3]), dice.length(1500)) for len_q in case.lens_q]
    return {"lengths": lengths}


def key_padding(dice, case):
    tensors = {"mask": None, "bias": None, dice.choice(["mask", "bias"]): dice.choice(["bk", "bk", "k"])}
    return masks_and_terms(dice, case) | tensors | {"bias_dtype": dice.choice([FP32, FP16, BF16]), "in_runs": True}


def block_masks(dice, case):
    axes = ("bhqk", "bqk", "hqk", "qk", "qk", "bk", "hk", "bq")
    tensors = {name: dice.choice(axes) for name in dice.choice([["mask"], ["bias"], ["mask", "bias"]])}
    terms = masks_and_terms(dice, case) | {"mask": None, "bias": None}
    return terms | tensors | {"bias_dtype": dice.choice([FP32, FP16, BF16]), "in_blocks": True}


def fp8(dice, case):
    changes = {"out_dtype": dice.maybe(0.2, FP32, FP32, E4M3, E5M2)}
    if case.dtype != FP32 and dice.chance(0.3):
        changes[dice.choice(["kv_dtype", "kv_dtype", "dtype"])] = dice.choice([E4M3, E4M3, E5M2])
    return changes


def fp8_and_scales(dice, case):
    changes = fp8(dice, case)
    if dice.chance(0.7 if len(changes) > 1 else 0.15):
        changes |= {name: dice.maybe(0.7, 0.75, "b", "h", "bh") for name in ("q_scale", "k_scale", "v_scale")}
        changes["out_scale"] = dice.maybe(0.4, 3.0, "")
    return changes


def masks_and_terms(dice, case):
    axes = ("bhqk", "bqk", "hqk", "qk", "bk", "hk", "bq")
    return {
        "sink_tokens": dice.choice([0, 1, 4, 130]) if case.window[0] is not None else 0,
        "chunk": dice.maybe(0.12, 1, 7, 64, 100, 256),
        "mask": dice.maybe(0.12, *axes),
        "tree_mask": max(case.lens_q) > 0 and dice.chance(0.1),
        "alibi_slopes": dice.maybe(0.12, "h", "bh"),
        "sink_logits": dice.maybe(0.15, FP32, BF16),
    } | ({"bias": dice.choice(axes), "bias_dtype": dice.choice([FP32, FP16, BF16])} if dice.chance(0.12) else {})


def layout(dice, case, k_forms=("batched", "varlen", "paged", "paged")):
    k_form = dice.choice(k_forms)
    return {
        "q_form": dice.choice(["batched", "varlen"]),
        "k_form": k_form,
        "page_size": dice.choice([1, 3, 16, 16, 17, 48, 64, 256]) if k_form == "paged" else Case.page_size,
        "spare_rows": dice.choice([0, 0, 0, 3]),
        "spare_slots": dice.choice([0, 1, 70]),
        "leftpad": dice.maybe(0.25, [dice.length(200) for _ in case.lengths]),
        "cache_rows": k_form != "varlen" and dice.chance(0.3),
        "max_seqlen_slack": dice.maybe(0.3, 0, 100),
    }


def append(dice, case):
    if not dice.chance(0.4):
        return {}
    counts = [min(dice.choice([len_q, len_q, dice.length(50)]), len_k) if len_q else 0 for len_q, len_k in case.lengths]
    if min(counts) > 0 and dice.chance(0.6):
        return {"appended": [min(counts)] * case.batch}
    return {"appended": counts, "new_form": "varlen"}


def rotary(dice, case):
    if not dice.chance(0.2 if case.appended is None else 0.6):
        return {}
    keys = dice.choice(["all", "none"] if case.appended is None else ["new", "new", "new", "all", "none"])
    drawn = RotaryCase(
        width=dice.maybe(0.5, 2 * dice.randint(1, case.dim // 2)),
        interleaved=dice.chance(0.5),
        keys=keys,
        table_dtype=case.dtype if case.dtype.itemsize > 1 and dice.chance(0.3) else FP32,
        positions=dice.choice(["", "q"] if keys == "none" else ["", "", "q", "k", "qk"]),
    )
    return {"rotary": drawn}


def schedule(dice, case):
    splits = dice.maybe(0.3, 1, 2, 7, 32, [dice.randint(1, 6) for _ in case.lengths])
    return {"splits": splits, "planned": dice.chance(0.2)}


LAST = (append, rotary, schedule)
