"""Lays a case's values out as the arguments of a call. Whatever the call must not use is poison."""

import math

import numpy as np
import torch

import heedful

from . import oracle, sparse_layout
from .case import FP32, Case
from .memory import POISON, Memory, bits, scatter

_PASSED_AS_THEY_ARE = (
    *("scale", "causal", "align", "window", "sink_tokens", "chunk", "softcap", "accumulate"),
    *("out_dtype", "splits", "batch_invariant", "sm_margin"),
)
_DRAWN_OPTIONS = (
    *("mask", "tree_mask", "bias", "alibi_slopes", "sink_logits"),
    *("q_scale", "k_scale", "v_scale", "out_scale"),
)


def _number_tokens(counts):
    """For tokens laid end to end: each one's sequence, and its index there."""
    sequences = np.repeat(np.arange(len(counts)), counts)
    return sequences, np.arange(counts.sum()) - (np.cumsum(counts) - counts)[sequences]


def _integers(numbers):
    return np.array(numbers, dtype=np.int64)


class Layout:
    """`q`, `k`, `v` and `options` are the arguments. Each `*_places` indexes a tensor by the tokens of the values."""

    def __init__(self, case, values, device):
        self.case, self.values, self.device = case, values, device
        self.memory = Memory(device)
        self.options = {
            name: getattr(case, name) for name in _PASSED_AS_THEY_ARE if getattr(case, name) != getattr(Case, name)
        }
        self._shuffle = np.random.default_rng(case.seed).permutation
        self._reachable_by_head = oracle.reachable_keys(case, values)
        self._reachable = self._reachable_by_head.any(1)
        q_outer, k_outer = self._place_queries(), self._place_slots() if case.lists_slots else self._place_keys()
        self._allocate_inputs((*q_outer, case.heads, case.dim), k_outer + case.k_shape, k_outer + case.v_shape)
        self.out = self.memory.blank("out", (*q_outer, case.heads, case.v_shape[1]), case.out_type, case.out_strides)
        self.lse = self.memory.blank("lse", (*q_outer, case.heads, 1), FP32, case.out_strides)[..., 0]
        self._store_tokens()
        if case.appended is not None:
            self._add_append()
        if case.rotary is not None:
            self._add_rotary()
        self._add_other_options()
        self.options |= sparse_layout.options(self)

    def appended_slots(self):
        """Where each new token goes, counting through the cache's first two axes."""
        outer, token = self.appended_places
        return (outer * self.k.shape[1] + token).int().view(self._new_shape)

    def _on_device(self, *arrays):
        return tuple(torch.from_numpy(array).to(self.device) for array in arrays)

    def _add_indices(self, name, numbers):
        self.options[name] = self.memory.indices(name, numbers)

    def _add_offsets(self, name, room):
        offsets = np.concatenate([[0], np.cumsum(room)])
        self._add_indices(name, offsets)
        return offsets

    def _place_queries(self):
        case = self.case
        lens = _integers(case.lens_q)
        room = lens + case.spare_rows
        sequences, rows = _number_tokens(lens)
        if case.q_form == "varlen":
            offsets = self._add_offsets("cu_seqlens_q", room)
            outer_shape = (case.q_tokens or int(offsets[-1]),)
            self.q_places = self._on_device(offsets[sequences] + rows)
        else:
            room = case.q_tokens or int(room.max(initial=0))
            outer_shape = (case.batch, room)
            self.q_places = self._on_device(sequences, rows)
        if (lens != room).any():
            self._add_indices("seqlens_q", lens)
        return outer_shape

    def _place_slots(self):
        slots, page_size = np.arange(self.case.key_count), self.case.page_size
        self.k_places = self._on_device(*np.divmod(slots, page_size))
        (self.appended_keys,) = self._on_device(slots[:0])
        return len(slots) // page_size, page_size

    def _place_keys(self):
        case = self.case
        lens, leftpads, lens_new = _integers(case.lens_k), _integers(case.leftpads), _integers(case.lens_new)
        room = leftpads + lens + case.spare_slots
        sequences, keys = _number_tokens(lens)
        slots = leftpads[sequences] + keys
        (self.appended_keys,) = self._on_device(np.flatnonzero(keys >= (lens - lens_new)[sequences]))

        if case.k_form == "varlen":
            offsets = self._add_offsets("cu_seqlens_k", room)
            outer_shape = self._slot_shape = (case.k_tokens or int(offsets[-1]),)
            self._slot_places = self._on_device(offsets[sequences] + slots)
        else:
            rows, row_count = np.arange(case.batch), case.batch
            if case.cache_rows:
                row_count += 2
                rows = self._shuffle(row_count)[: case.batch]
                self._add_indices("cache_rows", rows)
            room = case.k_tokens or int(room.max(initial=0))
            if case.k_form == "paged":
                room = max(1, math.ceil(room / case.page_size)) * case.page_size
            outer_shape = self._slot_shape = (row_count, room)
            self._slot_places = self._on_device(rows[sequences], slots)
        self.k_places = self._slot_places
        if case.k_form == "paged":
            outer_shape = self._place_pages(rows)

        if case.appended is not None or (leftpads + lens != room).any():
            self._add_indices("seqlens_k", leftpads + lens - lens_new)
        if case.leftpad is not None:
            self._add_indices("leftpad_k", leftpads)
        return outer_shape

    def _place_pages(self, own_rows):
        page_size = self.case.page_size
        row_count, columns = self._slot_shape[0], self._slot_shape[1] // page_size
        # Page 0 stays poison: a kernel that clamps a bad entry lands there.
        pages = 1 + self._shuffle(row_count * columns).reshape(row_count, columns)
        for sharers, count in self.case.shared_pages:
            pages[own_rows[list(sharers)], :count] = pages[own_rows[sharers[0]], :count]
        (pages,) = self._on_device(pages)
        rows, slots = self._slot_places
        self.k_places = (pages[rows, slots // page_size], slots % page_size)

        needed = self._reachable.index_fill(0, self.appended_keys, True)
        entries = (rows[needed], slots[needed] // page_size)
        table = self.options["page_table"] = self.memory.blank("page_table", pages.shape, torch.int32)
        table[entries] = pages[entries].int()
        return row_count * columns + 1, page_size

    def _allocate_inputs(self, q_shape, k_shape, v_shape):
        case, memory = self.case, self.memory
        if case.strides != "fused":
            self.q = memory.blank("q", q_shape, case.dtype, case.strides)
            self.k = memory.blank("k", k_shape, case.cache_type, case.strides)
            self.v = memory.blank("v", v_shape, case.cache_type, case.strides)
        elif q_shape[:-2] == k_shape[:-2] and case.dtype == case.cache_type:
            self.q, self.k, self.v = memory.fused("qkv", [q_shape, k_shape, v_shape], case.dtype)
        else:
            self.q, _ = memory.fused("q", [q_shape, q_shape], case.dtype)
            self.k, self.v = memory.fused("kv", [k_shape, v_shape], case.cache_type)

    def _allocate_appended(self, k_shape, v_shape):
        self.options["append"] = tuple(self.memory.fused("append", [k_shape, v_shape], self.case.dtype))
        return self.options["append"]

    def _store_tokens(self):
        scatter(self.q, self.q_places, self.values.q)
        # A shared slot holds its token if any sharer can reach it.
        used = self._reachable_by_head.index_fill(0, self.appended_keys, False)
        self._store_keys((self.k, self.v), self.k_places, used, self.values.k, self.values.v)
        self.appended_places = tuple(index[self.appended_keys] for index in self.k_places)

    def _store_keys(self, caches, places, used, *contents):
        """`used` is [keys, kv_heads]."""
        keys, heads = used.nonzero(as_tuple=True)
        for cache, tokens in zip(caches, contents, strict=True):
            scatter(cache, (*(index[keys] for index in places), heads), bits(tokens)[keys, heads])

    def _add_append(self):
        case = self.case
        lens = _integers(case.appended)
        if case.new_form == "varlen":
            self._new_shape = (int(self._add_offsets("cu_seqlens_new", lens)[-1]),)
            self._new_places = self._on_device(np.arange(lens.sum()))
        else:
            self._new_shape = (case.batch, int(lens.max()))
            self._new_places = self._on_device(*_number_tokens(lens))
        k_new, v_new = self._allocate_appended(self._new_shape + case.k_shape, self._new_shape + case.v_shape)
        scatter(k_new, self._new_places, self.values.k_new)
        scatter(v_new, self._new_places, self.values.v_new)

    def _add_rotary(self):
        values, rotary = self.values, self.case.rotary
        positions = {}

        def add_positions(name, shape, places, content):
            positions[name] = self.memory.blank(name, shape, torch.int32)
            positions[name][places] = content

        if values.positions_q is not None:
            add_positions("positions_q", self.q.shape[:-2], self.q_places, values.positions_q)
        if values.positions_k is not None and self.case.rotated_keys == "all":
            content = values.positions_k.masked_fill(~self._reachable, POISON)
            add_positions("positions_k", self._slot_shape, self._slot_places, content)
        elif values.positions_k is not None:
            add_positions("positions_k", self._new_shape, self._new_places, values.positions_k)
        tables = self.memory.holding("cos", values.cos), self.memory.holding("sin", values.sin)
        self.options["rotary"] = heedful.Rotary(*tables, interleaved=rotary.interleaved, keys=rotary.keys, **positions)

    def _add_other_options(self):
        case = self.case
        for name in _DRAWN_OPTIONS:
            value = getattr(self.values, name)
            if value is not None:
                self.options[name] = self.memory.holding(name, value) if isinstance(value, torch.Tensor) else value
        if case.bias is not None and {*"bqk"} <= {*case.bias}:
            for bias, (len_q, len_k) in zip(self.options["bias"], case.lengths, strict=True):
                bias[:, len_q:] = bias[:, :, len_k:] = math.nan
        if case.max_seqlen_slack is not None:
            self.options["max_seqlen_q"] = max([0, *case.lens_q]) + case.max_seqlen_slack
            if not case.lists_slots:
                self.options["max_seqlen_k"] = max([0, *case.lens_k]) + case.max_seqlen_slack
        if isinstance(case.splits, list | tuple):
            self._add_indices("splits", case.splits)
