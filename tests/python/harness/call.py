"""Runs a laid-out case and checks everything that it did: output, LSE, cache, and all other memory."""

import dataclasses
import math
import warnings
from typing import NamedTuple

import pytest
import torch

import heedful

from . import accuracy, oracle
from .layout import Layout
from .memory import ALIGNMENT, POISON, bits, gather, same_bits, scatter


class Result(NamedTuple):
    """The tokens of all sequences, end to end."""

    out: torch.Tensor  # [queries, heads, dim_v]
    lse: torch.Tensor  # [queries, heads]

    def same_bits(self, other):
        return same_bits(self.out, other.out) and same_bits(self.lse, other.lse)

    def rows(self, some):
        return Result(self.out[some], self.lse[some])


class Call(Layout):
    attend, explain, make_plan = map(staticmethod, (heedful.attention, heedful.explain, heedful.plan))

    def __init__(self, backend, case, values):
        super().__init__(case, values, backend.device)
        self.backend = backend
        self.options["backend"] = backend.name
        explanation = self.invoke(self.explain, out=self.out, lse=self.lse)
        self.kernel = explanation.kernel
        self.workspace = self.memory.blank("workspace", (explanation.workspace_bytes,), torch.uint8)
        self.plan = None
        self.memory.remember()

    @property
    def tensors(self):
        return self.q, self.k, self.v

    def invoke(self, function, **more):
        """Calls a function that takes this call's arguments. Copying an input that could be used as it is fails."""
        with warnings.catch_warnings():
            warnings.simplefilter("error" if all(map(_is_aligned, self.tensors)) else "ignore")
            return function(*self.tensors, **self.options | more)

    def launch(self):
        if self.case.planned and self.plan is None:
            self.plan = self.invoke(self.make_plan)
        self.invoke(self.attend, out=self.out, lse=self.lse, workspace=self.workspace, plan=self.plan)

    def expect_bad_sequence(self, poisoned, argument, needing=...):
        """The CPU raises before any write. A GPU gives that sequence NaN and serves the others.

        `needing` indexes the sequence's [queries, heads] that must be NaN. The rest of it may be NaN or right.
        """
        self.memory.remember()
        self.backend.expect_bad_index_data(self.launch, f"^{argument}: sequence {poisoned} ")
        if self.backend.is_gpu:
            self.verify(poisoned, needing)
        else:
            self.complain(self.memory.stray_writes())

    def check(self):
        """Takes the arguments as they are now, so a test may change them first."""
        self.memory.remember()
        self.launch()
        return self.verify()

    def check_by_replay(self, captured, replay):
        """Runs this call's contents through a graph that was captured on a call of the same shapes."""
        captured.memory.load(self.memory)
        replay()
        self.memory.load(captured.memory)
        return self.verify()

    def collect(self):
        """What a launch wrote. Poisons those places again, which readies the call for another launch."""
        result = Result(gather(self.out, self.q_places), gather(self.lse, self.q_places))
        caches = () if self.case.appended is None else (self.k, self.v)
        stored = [gather(cache, self.appended_places) for cache in caches]
        for cache in caches:
            bits(cache)[self.appended_places] = POISON
        for tensor in (self.out, self.lse, self.workspace):
            bits(tensor).fill_(POISON)
        return result, stored

    def verify(self, poisoned=None, needing=...):
        """Judges the last launch. `poisoned` is a sequence that had bad index data."""
        case = self.case
        if self.backend.is_gpu and poisoned is None:
            heedful.check_errors()
        padding_complaint = self._judge_padding(poisoned)
        result, stored = self.collect()
        values = self.values if case.appended is None else self._with_appended(stored, poisoned)
        expected = oracle.attention(case, values)
        if poisoned is not None:
            rows = oracle.spans(case.lens_q)[poisoned]
            is_nan = result.out[rows].float().isnan().all(-1)
            if not is_nan[needing].all():
                self.complain(f"the output of seq {poisoned} is not all NaN where it needs the bad index")
            for tensor in (*result, *expected):
                bits(tensor)[rows][is_nan] = 0
        self.complain(accuracy.judge(*result, expected, case.dtype, case.lens_q, case.accumulate))
        self.complain(padding_complaint or self.memory.stray_writes())
        return result

    def verify_append(self, poisoned=None):
        """Judges an append on its own."""
        self._with_appended(self.collect()[1], poisoned)
        self.complain(self.memory.stray_writes())

    def complain(self, complaint):
        if complaint:
            pytest.fail(f"{complaint} [{self.kernel}] {self.case}", pytrace=False)

    def _judge_padding(self, poisoned):
        """Rows that belong to no query are empty."""
        empty_lse = -math.inf if self.values.sink_logits is None else self.values.sink_logits.float()
        wrong = (self.out.float() != 0).any(-1) | (self.lse != empty_lse)
        wrong[self.q_places] = False
        if poisoned is not None and self.case.q_form == "batched":
            wrong[poisoned] = False
        if not wrong.any():
            return None
        lens = [wrong.shape[-2]] * (len(wrong) if wrong.ndim == 3 else 1)
        first = tuple(wrong.nonzero()[0].tolist())
        return (
            f"padding not empty in {accuracy.locate(wrong.flatten(0, -2), lens)}:"
            f" out {float(self.out[first][0]):.4g}, LSE {float(self.lse[first]):.4g}"
        )

    def _with_appended(self, stored, poisoned):
        """Checks the appended slots, and returns the values with what they hold: a rounding may go either way."""
        caches = {}
        for name, rows, exact in zip("kv", stored, oracle.appended_tokens(self.case, self.values), strict=True):
            self._judge_appended(name, accuracy.misrounded(rows, exact), rows, exact, poisoned)
            caches[name] = getattr(self.values, name).clone()
            scatter(caches[name], self.appended_keys, rows)
        return dataclasses.replace(self.values, **caches)

    def _judge_appended(self, name, wrong, rows, exact, poisoned):
        if poisoned is not None:
            wrong[oracle.spans(self.case.appended)[poisoned]] = False
        if wrong.any():
            self.complain(
                f"appended {name} wrong in {accuracy.locate(wrong.any(-1), self.case.appended)}"
                f" channels {accuracy.runs(wrong.nonzero()[:, 2])}:"
                f" {float(rows.double()[wrong][0]):.5g} for {float(exact[wrong][0]):.5g}"
            )


def _is_aligned(tensor):
    if tensor is None:
        return True
    sizes = (tensor.storage_offset(), tensor.shape[-1], *tensor.stride()[:-1])
    return tensor.stride(-1) == 1 and all(size * tensor.itemsize % ALIGNMENT == 0 for size in sizes)
