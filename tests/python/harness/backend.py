"""The back end under test."""

import dataclasses
import os
import re

import pytest
import torch

import heedful

from . import simulator
from .call import Call
from .case import BF16, FP16, MlaCase
from .mla_call import MlaCall
from .oracle import key_spans, spans
from .records_call import RecordsCall
from .ties import clear_rotary_ties
from .values import Random, draw_values

WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))  # processes that share the cores and the GPU
FEW_SMS = 4


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str

    @property
    def is_gpu(self):
        return self.name != "cpu"

    @property
    def is_real_gpu(self):
        return self.is_gpu and not simulator.IS_LOADED

    @property
    def device(self):
        return torch.device("cuda" if self.is_real_gpu else "cpu")

    @property
    def half_types(self):
        return (FP16,) if self.name == "sm75" else (BF16, FP16)

    @property
    def half(self):
        return self.half_types[0]

    @property
    def sms(self):
        if self.is_real_gpu:
            return torch.cuda.get_device_properties().multi_processor_count
        return simulator.current_gpu().sms if self.is_gpu else 1

    def require_bfloat16(self):
        if self.half != BF16:
            pytest.skip("Turing has no BF16 arithmetic")

    def require_hardware(self):
        if self.is_gpu and not self.is_real_gpu:
            pytest.skip("needs a real GPU")

    def adapt(self, case):
        """Turing runs in FP16 what the others run in BF16. A simulated GPU has few SMs to spare."""
        if gpu := simulator.current_gpu():
            case = case.but(sm_margin=min(case.sm_margin, gpu.sms // 2))
        if case.dtype != BF16 or self.half == BF16 or case.accumulate == "fp16":
            return case
        swap = {BF16: FP16}.get
        rotary = case.rotary and dataclasses.replace(
            case.rotary, table_dtype=swap(case.rotary.table_dtype, case.rotary.table_dtype)
        )
        return case.but(dtype=FP16, out_dtype=swap(case.out_dtype, case.out_dtype), rotary=rotary)

    def sized(self, *, cpu, gpu):
        """A GPU needs more work than a CPU has time for before it runs several waves of CTAs."""
        return gpu if self.is_real_gpu else cpu

    def on_few_sms(self, case):
        """A small case then gets the kernels and the schedule of a large one."""
        return case.but(sm_margin=self.sms - FEW_SMS) if self.is_real_gpu else case

    def random(self, seed=0):
        return Random(seed, self.device)

    def draw(self, case, **contents):
        """Normal random values, but for the given contents."""
        case = self.adapt(case)
        values = draw_values(case, self.device)
        clear_rotary_ties(case, values)
        values.assign(**contents)
        return values

    def prepare(self, case, values=None, **contents):
        kind = (RecordsCall if case.cache_format else MlaCall) if isinstance(case, MlaCase) else Call
        return kind(self, self.adapt(case), values or self.draw(case, **contents))

    def check(self, case, values=None, **contents):
        """Runs the case, fails unless it is right in every way, and returns its result."""
        call = self.prepare(case, values, **contents)
        call.launch()
        return call.verify()

    def check_variant(self, case, **variants):
        """The same, for a case that aims at a variant. A keyword gives the words that a back end must name it by."""
        call = self.prepare(case)
        assert variants.get(self.name, "") in call.kernel, call.kernel
        return call.check()

    def check_unless_refused(self, case, refusal):
        """For an option that a back end may lack, but never ignore. `refusal` is a pattern of the message."""
        try:
            call = self.prepare(case)
        except ValueError as error:
            assert re.search(refusal, str(error)), error
        else:
            call.check()

    def check_replays(self, case, later_cases):
        """Captures a case, with its plan's update if it has one, and replays that on others of the same shapes."""
        captured = self.prepare(case)
        captured.check()

        def step():
            if case.planned:
                captured.plan.update()
            captured.launch()

        replay = self.capture(step)
        for later in later_cases:
            self.prepare(later).check_by_replay(captured, replay)

    def check_with_mean(self, case):
        """The same with V drawn around 1, so that a sum's errors do not cancel."""
        values = self.draw(case)
        values.assign(v=values.v.float() + 1)
        return self.check(case, values)

    def check_each_sequence_alone(self, case, values=None):
        """Fails unless each sequence gives the same bits on its own as in the batch."""
        values = values or self.draw(case)
        together = self.check(case, values)
        for lengths, rows, keys in zip(case.lengths, spans(case.lens_q), key_spans(case), strict=True):
            call = self.prepare(case.but(lengths=[lengths]), values.tokens_at(rows, keys))
            if not call.check().same_bits(together.rows(rows)):
                call.complain("other bits alone than in a batch")

    def expect_bad_index_data(self, work, match):
        """The CPU raises at once, and a GPU once, at the next check."""
        if self.is_gpu:
            work()
        with pytest.raises(ValueError, match=match):
            (heedful.check_errors if self.is_gpu else work)()
        heedful.check_errors()

    def capture(self, work):
        """A function that does `work` again: on a GPU, by replaying a graph captured on a side stream."""
        if not self.is_real_gpu:
            return work
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # torch.cuda.graph would also empty the allocator's cache, which slows every later test.
        with torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="thread_local")  # else JAX's polling thread would get an error
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay
