"""Seeded random mixes of the options that skip keys, each with all the others that it goes with."""

import dataclasses

from . import random_steps as steps
from .case import BF16, E4M3, FP32, UINT8, V3_2, V4, BlockMaskCase, Case, ExtraCacheCase, ListsCase, RangesCase
from .random_steps import Dice

LIST_STRIDES = ("dense", "dense", "dense", "padded", "transposed", "every_other_channel", "shifted")
LIST_HEADS = ((12, 1), (24, 2), (16, 1), (32, 2), (64, 1), (70, 1))


def key_ranges_case(seed, backend):
    """Every option of attention, with a first or last key for each query."""
    return _attention_case(seed, backend, _key_ranges, _sometimes(0.15, _block_mask))


def listed_squares_case(seed, backend):
    """Every option of attention, under a BlockMask."""
    return _attention_case(seed, backend, _block_mask, _sometimes(0.15, _key_ranges))


def key_lists_case(seed, backend):
    """Every option of attention that goes with key lists."""
    return _attention_case(seed, backend, _key_lists, _sometimes(0.2, _key_ranges), _fit_lists, heads=_list_heads)


def sparse_mla_case(seed, backend):
    """Every option of mla_decode, over plain caches."""
    return _mla_case(seed, backend, _sometimes(0.3, _no_rope), lists=0.7)


def records_case(seed, backend):
    """Every option of mla_decode, over records."""
    return _mla_case(seed, backend, _records, lists=0.5)


def _attention_case(seed, backend, *sparsity, heads=steps.wide_heads):
    dice = Dice(seed)
    case = steps.basic_options(dice, backend).but(seed=seed)
    resize = dice.choice([_sometimes(0.3, steps.decodes), steps.long_rows])
    case = dice.apply(case, resize, heads, steps.fp8_and_scales, steps.masks_and_terms, steps.layout, *steps.LAST)
    return dice.apply(case, *sparsity)


def _mla_case(seed, backend, cache, lists):
    dice = Dice(seed)
    case = steps.mla_options(dice, backend).but(seed=seed)
    case = dice.apply(case, _sometimes(0.3, _mla_prompts), steps.fp8, steps.mla_scales, steps.mla_layout, *steps.LAST)
    return dice.apply(case, _mla_rules, cache, _sometimes(lists, _key_lists), _sometimes(0.3, _extra_cache), _fit_lists)


def _sometimes(probability, step):
    return lambda dice, case: step(dice, case) if dice.chance(probability) else {}


def _key_ranges(dice, _case):
    ranges = RangesCase(
        kind=dice.choice(["documents", "documents", "spans", "random", "wild"]),
        ends=dice.choice([RangesCase.ends, RangesCase.ends, ("first_key",), ("last_key",)]),
        mean_length=dice.choice([5, 60, 60, 200]),
        shared=dice.chance(0.2),
        strides=dice.choice(["dense", "dense", "every_other_channel"]),
    )
    return {"key_ranges": ranges}


def _block_mask(dice, case):
    def bound(lens):
        return max(lens) + (dice.choice([0, 0, 1, 150]) if len(set(lens)) > 1 else 0)

    mask = BlockMaskCase(
        block_size=dice.choice([64, 128]),
        axes=dice.choice(["", "b", "h", "bh"]),
        density=dice.choice([0.2, 0.6, 0.6, 1.0]),
        patterns=dice.choice([None, None, 0, 1, 2, 6, 6, 20]),
        width=dice.maybe(0.3, 0, 1, 2, 3, 40),
        lengths=(bound(case.lens_q), bound(case.lens_k)),
        strides=dice.choice(LIST_STRIDES),
    )
    return {"block_mask": mask}


def _list_heads(dice, case):
    """The groups of real models, with few enough queries to keep the case small."""
    if not dice.chance(0.3):
        return steps.wide_heads(dice, case)
    heads, kv_heads = dice.choice(LIST_HEADS)
    lengths = [(min(len_q, 1200 // heads), len_k) for len_q, len_k in case.lengths]
    return {"heads": heads, "kv_heads": kv_heads, "lengths": lengths}


def _lists(dice, block_size, **fields):
    return ListsCase(
        width=-(-dice.length(dice.choice([70, 300])) // block_size) + dice.choice([0, 0, 0, 2]),
        block_size=block_size,
        alike=dice.chance(0.5),
        ascending=dice.chance(0.3),
        holes=dice.choice([0.0, 0.0, 0.1, 0.9]),
        repeats=dice.choice([0.0, 0.0, 0.02, 0.5]),
        counts=dice.chance(0.4),
        strides=dice.choice(LIST_STRIDES),
        **fields,
    )


def _key_lists(dice, _case):
    block_size, slots = dice.choice([1, 1, 1, 1, 3, 4, 4, 16, 64, 128]), dice.chance(0.35)
    head_axis = dice.choice([None, None, "", "h", "h"])
    return {"key_lists": _lists(dice, block_size, slots=slots, head_axis=head_axis, past_only=dice.chance(0.5))}


def _extra_cache(dice, _case):
    lists = _lists(dice, 1, head_axis=dice.maybe(0.3, ""))
    return {"extra_cache": ExtraCacheCase(lists, pages=dice.randint(1, 9), page_size=dice.choice([1, 2, 17, 64]))}


def _fit_lists(_dice, case):
    """Takes away the options that the case's lists do not go with."""
    if case.key_lists is None and getattr(case, "extra_cache", None) is None:
        return {}
    refused = ["mask", "tree_mask", "bias", "alibi_slopes"]
    if case.lists_slots:
        refused += ["window", "sink_tokens", "chunk", "key_ranges", "rotary", "appended", "leftpad", "cache_rows"]
    changes = {"rotary": _without_all_keys(case.rotary)} | {name: getattr(Case, name) for name in refused}
    return changes | ({"causal": False} if case.lists_slots else {})


def _without_all_keys(rotary):
    if rotary is None or rotary.keys != "all":
        return rotary
    return dataclasses.replace(rotary, keys="none", positions=rotary.positions.replace("k", ""))


def _mla_prompts(dice, case):
    return {"lengths": [(dice.randint(1, 600 // max(case.heads, 8)), len_k) for len_k in case.lens_k]}


def _mla_rules(dice, _case):
    window = (dice.maybe(0.3, 127, dice.length(300)), dice.maybe(0.1, 0, 1, 3))
    return {"window": window, "sink_logits": dice.maybe(0.3, FP32, FP32, BF16)}


def _no_rope(_dice, _case):
    return {"dim": 0, "rotary": None}


def _records(dice, case):
    changes = {
        "cache_format": dice.choice([V3_2, V4]),
        "records_dtype": dice.choice([UINT8, E4M3]),
        "dtype": case.dtype if case.dtype.itemsize > 1 else Case.dtype,
        "kv_dtype": None,
        "kv_scale": None,
        "dim_v": 512,
    }
    if changes["cache_format"] == V4:
        return changes | _no_rope(dice, case)
    return changes | {"dim": 64, "rotary": _without_all_keys(case.rotary)}
