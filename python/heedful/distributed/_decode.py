"""Decode: every rank has the queries and a part of the cache, and the ranks exchange only their results."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import heedful
from heedful._frameworks.numbers import integer, window_bounds
from heedful._frameworks.torch_gradients import bar_backward
from heedful.distributed._shards import place
from heedful.distributed._states import finish

# A rank cannot tell where its keys lie in the whole sequence, so these must be None or mean their defaults.
_POSITIONAL: dict[str, Callable[[Any], bool]] = {
    "align": lambda align: align == "end",
    "window": lambda window: all(bound is None for bound in window_bounds(window, "window")),
    "sink_tokens": lambda tokens: integer(tokens, "sink_tokens") == 0,
    "chunk": lambda _: False,
    "alibi_slopes": lambda _: False,
    "rotary": lambda _: False,
}
# These concern the queries' own tokens, or must count once.
_ON_ONE_RANK = ("append", "cu_seqlens_new", "tree_mask", "sink_logits")
_OF_THE_RESULT = ("out", "out_dtype", "lse", "return_lse")
_LSE_CHANNELS = 4  # keeps the rows of a state aligned


def sharded_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    newest_rank: int = -1,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Any:
    """`heedful.attention` over the union of the ranks' caches. Every rank passes the same `q`, and gets the result.

    `k`, `v` and their lengths, pages and scales describe this rank's part, which may be empty. `newest_rank` is the
    rank in the group that holds the queries' own tokens; `causal`, `tree_mask` and `append` act there alone.
    """
    return _attend(heedful.attention, (q, k, v), newest_rank, group, options)


def sharded_mla_decode(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    kv_latent: torch.Tensor,
    k_rope: torch.Tensor,
    *,
    newest_rank: int = -1,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Any:
    """`heedful.mla_decode` over the union of the ranks' caches, in the manner of `sharded_attention`."""
    return _attend(heedful.mla_decode, (q_latent, q_rope, kv_latent, k_rope), newest_rank, group, options)


def _attend(
    function: Callable[..., Any],
    operands: tuple[torch.Tensor, ...],
    newest_rank: int,
    group: dist.ProcessGroup | None,
    options: dict[str, Any],
) -> Any:
    rank, ranks = place(group)
    newest_rank = integer(newest_rank, "newest_rank")
    if not -ranks <= newest_rank < ranks:
        raise ValueError(f"newest_rank: got {newest_rank}; the group has ranks 0 to {ranks - 1}")
    for name, is_default in _POSITIONAL.items():
        if options.get(name) is not None and not is_default(options[name]):
            raise ValueError(
                f"{name}: it depends on positions, which a rank's part of a cache does not tell; leave it out"
            )
    # Refused on every rank, or those whose call fits the plan would wait for the others.
    if options.get("plan") is not None:
        raise ValueError("plan: a sharded call changes the options from rank to rank, and plans itself; leave it out")
    # Every rank's result depends on these, though one rank alone reads them.
    read_by_one = [
        each for each in (options.get("sink_logits"), *(options.get("append") or ())) if torch.is_tensor(each)
    ]
    if rank != newest_rank % ranks:
        options = {name: value for name, value in options.items() if name not in _ON_ONE_RANK} | {"causal": False}
    wanted = {name: options.pop(name) for name in _OF_THE_RESULT if name in options}

    out, lse = function(*operands, out_dtype=torch.float32, return_lse=True, **options)
    # One message rather than two, since a decoding step is bound by latency.
    state = torch.cat([out, lse[..., None].expand(*lse.shape, _LSE_CHANNELS)], -1)
    states = state.new_empty((ranks, *state.shape))
    dist.all_gather(list(states), state.detach(), group=group)
    bar_backward({"states": states}, [state, *read_by_one])
    outs, lses = states[..., :-_LSE_CHANNELS], states[..., -1]
    return finish(outs, lses, operands[0], backend=options.get("backend"), **wanted)
