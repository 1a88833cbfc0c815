"""The accuracy that docs/semantics.md promises. Each check returns a one-line complaint, or None."""

import itertools

import torch

from .case import BF16, E4M3, E5M2, FP16, FP32
from .oracle import round_to

RELATIVE_L2 = {BF16: 4e-3, FP16: 6e-4, FP32: 1e-5, E4M3: 5e-2, E5M2: 5e-2}  # by Q's type
MIN_BOUND_WITH_FP16_SUMS = 3e-3
ROW_FACTOR = 5
FP32_ROUNDINGS = 4 * torch.finfo(FP32).eps
# The overall bound is one on an average. A few numbers that carry the whole norm answer to the row bound alone.
FEWEST_FOR_AVERAGE = 16


def judge(out, lse, expected, dtype, lens_q, accumulate="fp32"):
    """`out` is [queries, heads, dim], for sequences of `lens_q` queries of type `dtype`. `lse` may be None."""
    if out.numel() == 0:
        return None
    bound = max(RELATIVE_L2[dtype], MIN_BOUND_WITH_FP16_SUMS if accumulate == "fp16" else 0)
    lse_bound = 2e-2 if dtype.itemsize == 1 or accumulate == "fp16" else 1e-3
    return _judge_out(out, expected, bound, lens_q) or (
        None if lse is None else _judge_lse(lse, expected, lse_bound, lens_q)
    )


def misrounded(stored, exact):
    """Where FP32 arithmetic on numbers of the row's size, rounded once, cannot have given the stored value."""
    slack = FP32_ROUNDINGS * exact.abs().amax(-1, keepdim=True) if exact.shape[-1] else 0
    low, high = (round_to(exact + sign * slack, stored.dtype).double() for sign in (-1, 1))
    return ~((low <= stored.double()) & (stored.double() <= high))


def locate(wrong, lens):
    """Where a [tokens, heads] mask is set."""
    tokens, heads = wrong.nonzero().cpu().T
    starts = torch.tensor([0, *itertools.accumulate(lens)])
    sequences = torch.searchsorted(starts, tokens.contiguous(), right=True) - 1
    first = sequences == sequences[0]
    rows = tokens[first] - starts[sequences[0]]
    return (
        f"{len(tokens)}/{wrong.numel()} rows, seqs {runs(sequences)};"
        f" seq {int(sequences[0])} rows {runs(rows)} heads {runs(heads[first])}"
    )


def runs(indices, limit=4):
    """Like 0-63,128."""
    numbered = enumerate(indices.unique().tolist())
    groups = [[index for _, index in run] for _, run in itertools.groupby(numbered, lambda pair: pair[1] - pair[0])]
    names = [f"{group[0]}-{group[-1]}" if len(group) > 1 else str(group[0]) for group in groups]
    return ",".join(names if len(names) <= limit else [*names[: limit - 1], "..", names[-1]])


def _judge_out(out, expected, bound, lens_q):
    difference = out.double() - expected.out
    error, norm = difference.norm(dim=-1), expected.out.norm(dim=-1)
    row_limit = ROW_FACTOR * bound * torch.maximum(norm, expected.spread)
    limit = bound * norm.norm()
    if out.dtype.itemsize == 1 or RELATIVE_L2[out.dtype] > bound:
        # A coarser output type adds its own rounding: |round(x) - e| <= |round(e) - e| + 2 |x - e|.
        rounding = (round_to(expected.out, out.dtype).double() - expected.out).norm(dim=-1)
        row_limit, limit = rounding + 2 * row_limit, rounding.norm() + 2 * limit
    else:
        # Below its normal numbers a type has fixed steps, and not even the exact result is within half of one.
        numbers = torch.finfo(out.dtype)
        half_steps = (expected.out.abs() < numbers.tiny) & (expected.out != 0)
        rounding = half_steps.double().norm(dim=-1) * (numbers.tiny * numbers.eps / 2)
        row_limit, limit = rounding + row_limit, rounding.norm() + limit

    wrong = ~(error <= row_limit)
    if wrong.any():
        token, head = wrong.nonzero()[0].tolist()
        channels = (~(difference[token, head].abs() <= row_limit[token, head] / out.shape[-1] ** 0.5)).nonzero()
        channel = int(channels[0])
        finite = error.isfinite()
        worst = (error / row_limit)[wrong & finite]
        how = [f"{int((~finite).sum())} NaN/Inf"] if not finite.all() else []
        how += [f"up to {float(worst.max()):.3g}x the limit"] if len(worst) else []
        return (
            f"out wrong ({', '.join(how)}) in {locate(wrong, lens_q)} channels {runs(channels)}:"
            f" {float(out[token, head, channel]):.4g} for {float(expected.out[token, head, channel]):.4g}"
        )
    if (error.norm() > limit) & (norm.norm() ** 2 >= FEWEST_FOR_AVERAGE * expected.out.abs().max() ** 2):
        return f"out has relative L2 error {float(error.norm() / norm.norm()):.3g} > {float(limit / norm.norm()):.3g}"
    return None


def _judge_lse(lse, expected, bound, lens_q):
    # The second term matters only where an LSE is so large that FP32 cannot hold it to within the first.
    limit = bound + FP32_ROUNDINGS * expected.lse.abs().nan_to_num(posinf=0.0)
    wrong = ~((lse == expected.lse) | ((lse - expected.lse).abs() <= limit))
    if not wrong.any():
        return None
    return f"LSE wrong in {locate(wrong, lens_q)}: {float(lse[wrong][0]):.7g} for {float(expected.lse[wrong][0]):.7g}"
