"""Seeded random mixes of options."""

from . import random_steps as steps
from .random_steps import Dice


def basic_case(seed, backend):
    """Uniform and ragged batches, with causal, window and softcap."""
    dice = Dice(seed)
    case = steps.basic_options(dice, backend).but(seed=seed)
    if dice.chance(0.5):
        return case.but(lengths=[case.lengths[0]] * case.batch)
    case = case.but(q_form="varlen", k_form="varlen", max_seqlen_slack=dice.maybe(0.5, 0, 0, 100))
    return case.but(q_tokens=sum(case.lens_q) + dice.choice([0, 0, 5, 200]), k_tokens=sum(case.lens_k) + 3)


def any_case(seed, backend):
    """Every option."""
    return _with_every_option(seed, backend, steps.decodes)


def long_cache_case(seed, backend):
    """Every option, with too few queries to fill a GPU."""
    return _with_every_option(seed, backend, steps.long_caches)


def many_rows_case(seed, backend):
    """Every option, in a step with many rows for each KV head."""
    return _with_every_option(seed, backend, steps.many_rows)


def fp16_sums_case(seed, backend):
    """Every option that goes with accumulate="fp16"."""
    dice = Dice(seed)
    dim, dim_v = dice.choice(steps.TILE_DIMS[:2]) if dice.chance(0.6) else (16 * dice.randint(1, 8) for _ in "kv")
    case = steps.basic_options(dice, backend).but(seed=seed, dim=dim, dim_v=dim_v, accumulate="fp16")
    case = dice.apply(case, steps.fp8_and_scales, steps.masks_and_terms, steps.layout, steps.append, steps.rotary)
    return case.but(planned=dice.chance(0.2))


def mla_case(seed, backend):
    """Every option of mla_decode."""
    dice = Dice(seed)
    case = steps.mla_options(dice, backend).but(seed=seed)
    return dice.apply(case, steps.fp8, steps.mla_scales, steps.mla_layout, *steps.LAST)


def prefix_tree_case(seed, backend):
    """Every option of attention or mla_decode, in a step whose sequences begin with the same pages."""
    dice = Dice(seed)
    is_mla = dice.chance(0.25)
    case = (steps.mla_options if is_mla else steps.basic_options)(dice, backend).but(seed=seed)
    options = (steps.fp8, steps.mla_scales) if is_mla else (steps.fp8_and_scales, steps.masks_and_terms)
    case = dice.apply(case, steps.sharers, *options, steps.paged_layout, *steps.LAST, steps.prefix_tree)
    if dice.chance(0.3):
        return case
    # A GPU shares only with a plan, and only where that pays.
    case = case.but(planned=True, splits=None, rotary=case.rotary if dice.chance(0.2) else None)
    return backend.on_few_sms(case)


def block_mask_case(seed, backend):
    """Every option, under a mask or a bias that hides whole blocks."""
    case = _with_every_option(seed, backend, steps.long_rows, steps.block_masks)
    return backend.on_few_sms(case) if seed % 2 else case  # A GPU classifies a mask only where that pays.


def padded_case(seed, backend):
    """Key padding: with every option, or in uniform prompts, which a GPU runs as it would with no tensor."""
    if seed % 2:
        return _with_every_option(seed, backend, steps.decodes, steps.key_padding)
    dice = Dice(seed)
    case = steps.basic_options(dice, backend).but(seed=seed, batch_invariant=False)
    case = case.but(lengths=[(dice.randint(200, 400), dice.randint(400, 900))] * case.batch)
    return backend.on_few_sms(dice.apply(case, steps.key_padding))


def short_keys_case(seed, backend):
    """Narrow heads over few keys, with a head for each SM."""
    dice = Dice(seed)
    case = steps.basic_options(dice, backend).but(seed=seed, batch_invariant=False, sm_margin=0)
    lengths = [(dice.length(400), dice.length(160)) for _ in case.lengths]
    dim, dim_v = (8 * dice.randint(1, 10) for _ in "kv")
    case = case.but(lengths=lengths, heads=2 * backend.sms, kv_heads=dice.choice([1, 2]) * backend.sms)
    case = case.but(dim=dim, dim_v=dim_v)
    if dice.chance(0.6):
        case = case.but(lengths=[lengths[0]] * case.batch)
    else:
        slack = dice.choice([0, 30])
        case = case.but(q_form="varlen", k_form="varlen", max_seqlen_slack=slack, planned=dice.chance(0.5))
    if dice.chance(0.3):
        return dice.apply(case, steps.masks_and_terms)
    return case.but(causal=False, window=(None, None), softcap=None)


def _with_every_option(seed, backend, resize, masks=None):
    dice = Dice(seed)
    case = steps.basic_options(dice, backend).but(seed=seed)
    terms = masks or steps.masks_and_terms
    return dice.apply(case, steps.wide_heads, resize, steps.fp8_and_scales, terms, steps.layout, *steps.LAST)
