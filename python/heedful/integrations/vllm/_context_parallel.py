"""Decode context parallelism (DCP): ranks that hold the same KV head deal each sequence's cached tokens among them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens


class LocalContext:
    """Counts this rank's share of the tokens cached before a step, in a buffer that graphs can read."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        self._interleave = vllm_config.parallel_config.cp_kv_cache_interleave_size
        # A graph's padding can make more sequences than the scheduler allows, but never more than tokens.
        most = vllm_config.scheduler_config.max_num_batched_tokens
        self._lengths = torch.zeros(most, dtype=torch.int32, device=device)

    def lengths(self, cu_seqlens_q: torch.Tensor, seqlens_k: torch.Tensor) -> torch.Tensor:
        group = get_dcp_group()
        cached = (seqlens_k - cu_seqlens_q.diff()).clamp_(min=0)
        local = get_dcp_local_seq_lens(cached, group.world_size, group.rank_in_group, self._interleave)
        return self._lengths[: len(local)].copy_(local)


class ContextExchange:
    """Attends with the whole group's query heads over this rank's context, and merges the ranks' results by LSE."""

    def __init__(self, vllm_config: Any) -> None:
        # These two have moved between releases, and this module names them in all.
        from vllm.v1.attention.backends.flash_attn import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

        self._merge = dcp_a2a_lse_reduce if vllm_config.parallel_config.dcp_comm_backend == "a2a" else cp_lse_ag_out_rs

    def __call__(self, query: torch.Tensor, attend: Callable[[torch.Tensor], Any]) -> Any:
        group = get_dcp_group()
        return self._merge(*attend(group.all_gather(query.contiguous(), dim=1)), group, return_lse=True)
