"""SGLang's batches as heedful's index data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_spec

from heedful.integrations._step_plans import StepPlans


@dataclass(slots=True)
class Step:
    """What the layers of one forward pass share."""

    # The leading axes of the queries: `(batch, -1)`, or `(-1,)` if they are ragged.
    query_axes: tuple[int, ...]
    # heedful's options that describe the queries.
    queries: dict[str, Any]
    # Lengths, page tables and the tree mask. A CUDA graph needs these at fixed addresses.
    tensors: dict[str, torch.Tensor]
    # The options that describe MLA's expanded keys, which lie end to end.
    packed_keys: dict[str, Any]
    window_slots: torch.Tensor | None = None
    plans: StepPlans = field(default_factory=StepPlans)


def drafts_are_trees(runner: Any) -> bool:
    # N-gram drafts branch at any breadth, since several matches and the padding all hang from the root.
    algorithm = runner.spec_algorithm
    return bool(algorithm.is_ngram() or (algorithm.is_speculative() and get_spec().speculative_eagle_topk > 1))


class StepBuilder:
    """Makes each step's index data, without waiting for the device."""

    def __init__(self, runner: Any) -> None:
        self._slots_of_requests = runner.req_to_token_pool.req_to_token
        self._ids = runner.runner_ids
        self._page_size = runner.page_size
        self._has_window_pool = runner.token_to_kv_pool.layer_router.routes_to(IdSpaceKind.SLIDING_WINDOW)
        self._is_mla = runner.use_mla_backend
        self._has_trees = drafts_are_trees(runner)
        self._buffers: dict[str, torch.Tensor] = {}

    def build(self, batch: Any) -> Step:
        mode, drafts, longest = batch.forward_mode, 0, int(batch.seq_lens_cpu.max())
        axes: tuple[int, ...] = (batch.batch_size, -1)
        queries, packed_keys = {}, {}
        if mode in (ForwardMode.EXTEND, ForwardMode.MIXED):
            axes = (-1,)
            queries = {
                "cu_seqlens_q": _offsets(batch.extend_seq_lens),
                "max_seqlen_q": int(max(batch.extend_seq_lens_cpu)),
            }
            if self._is_mla:
                packed_keys = {"cu_seqlens_k": _offsets(batch.seq_lens), "max_seqlen_k": longest}
        elif mode == ForwardMode.TARGET_VERIFY:
            # Only in this mode do SGLang's lengths leave out the new tokens.
            drafts = batch.spec_info.draft_token_num
        elif mode != ForwardMode.DECODE:
            raise ValueError(f"heedful does not support SGLang's forward mode {mode.name}")

        first_slots = self._slots_of_requests[batch.req_pool_indices, : longest + drafts : self._page_size]
        tensors = {"seqlens_k": batch.seq_lens.int() + drafts, "pages": self._pages(first_slots)}
        if self._has_window_pool:
            tensors["window_pages"] = self._pages(self.window_slots(first_slots))
        if drafts and self._has_trees:
            tensors["tree_mask"] = _tree_mask(batch.spec_info.custom_mask, batch.seq_lens, drafts)
        return Step(axes, queries, tensors, packed_keys)

    def window_slots(self, slots: torch.Tensor) -> torch.Tensor | None:
        """The same tokens' slots in the smaller pool that the windowed layers may have."""
        return self._ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots) if self._has_window_pool else None

    def allocate_for_graphs(self, batch_size: int, len_q: int) -> None:
        new = self._slots_of_requests.new_zeros
        pages = -(-self._slots_of_requests.shape[1] // self._page_size)
        self._buffers = {"seqlens_k": new(batch_size), "pages": new(batch_size, pages)}
        if self._has_window_pool:
            self._buffers["window_pages"] = new(batch_size, pages)
        if self._has_trees:
            self._buffers["tree_mask"] = new(batch_size, len_q, len_q, dtype=torch.bool)

    def build_for_graph(self, batch: Any) -> Step:
        """As `build`, at fixed addresses, and with page tables so wide that they bound every replay's lengths."""
        step = self.build(batch)
        for name, values in step.tensors.items():
            buffer = step.tensors[name] = self._buffers[name][: batch.batch_size]
            buffer[..., : values.shape[-1]].copy_(values)
        return step

    def _pages(self, first_slots: torch.Tensor) -> torch.Tensor:
        return (first_slots if self._page_size == 1 else first_slots // self._page_size).int()


def _offsets(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def _tree_mask(flat: torch.Tensor, lengths: torch.Tensor, drafts: int) -> torch.Tensor:
    """Picks `[batch, drafts, drafts]` from SGLang's mask, whose rows on a GPU begin with a sequence's cached keys."""
    from sglang.srt.speculative.eagle_utils import TreeMaskMode, default_tree_mask_mode

    skipped = lengths if default_tree_mask_mode() == TreeMaskMode.FULL_MASK else torch.zeros_like(lengths)
    row_ends = (skipped + drafts)[:, None].expand(-1, drafts).flatten().cumsum(0)
    places = row_ends.view(-1, drafts, 1) + torch.arange(-drafts, 0, device=flat.device)
    # The sequences that pad a graph's batch have no rows in the mask, and their output is not used.
    return flat[places.clamp(max=len(flat) - 1)].bool()
