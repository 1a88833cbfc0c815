"""The simulator catches faults that are planted in the PTX of the real kernels."""

import contextlib
import re

import pytest

import heedful
from harness import Backend, Case, MlaCase, simulator

pytestmark = pytest.mark.skipif(not simulator.IS_LOADED, reason="needs the simulator")

MLA = MlaCase([(1, 700), (1, 300)], heads=64, k_form="paged", page_size=64)
CASES = {
    "sm80": Case([(200, 300)], heads=2),
    "sm90": Case([(300, 128)], heads=12),  # Items this short are dealt, and so reuse a Q buffer at once.
    "sm100": MLA,
}
ANY_RACE = "too early|missing fence|(out|LSE) wrong|deadlock|wrong (byte|arrival) count|out of bounds|misaligned"

WAIT = r"(mbarrier\.try_wait\.parity\S* p, \[\S+\]), (\S+);"
BYTES = r"(mbarrier\.arrive\.expect_tx\S* _, \[\S+\]), (\S+);"
FOR_ODD_AND_EVEN_WARPS = (
    r"{.reg .b32 planted; .reg .pred odd; mov.u32 planted, %tid.x; and.b32 planted, planted, 32;"
    r" setp.ne.u32 odd, planted, 0; @odd \g<0> @!odd \g<0>}"
)
DESCRIPTOR_OF_B = {
    "sm90": r"(wgmma\.mma_async[^;]*, )(%rd\d+)(, p, )",
    "sm100": r"(tcgen05\.mma[^;]*, )(%rd\d+)(, %r\d+, \{)",
}


def changed(operation, amount):
    """For a pattern of an instruction and its last operand."""
    return rf"{{.reg .b32 planted; {operation} planted, \2, {amount}; \1, planted;}}"


def dropped(opcode):
    return rf"{re.escape(opcode)}[^;]*;", ""


def fault(name, families, pattern, replacement, report):
    return [
        pytest.param(family, pattern, replacement, report, marks=pytest.mark.gpu(family), id=f"{family}-{name}")
        for family in families.split()
    ]


def wrong_stride(family):
    """Groups of eight rows are 512 bytes apart, not 1024."""
    replacement = rf".reg .b64 planted; sub.s64 planted, \2, {512 // 16 << 32}; \1planted\3"
    return fault("wrong descriptor stride", family, DESCRIPTOR_OF_B[family], replacement, "out wrong")


FAULTS = [
    *fault("wrong phase", "sm90 sm100", WAIT, changed("xor.b32", 1), ANY_RACE),
    *fault(
        "phase that never changes", "sm90 sm100", WAIT, r"\1, 0;", "(deadlock|endless loop).*waits for the mbarrier"
    ),
    *fault("dropped barrier wait", "sm90 sm100", WAIT, "setp.eq.u32 p, 0, 0;", ANY_RACE),
    *fault("dropped copy wait", "sm80", *dropped("cp.async.wait_"), "read too early: shared memory"),
    *fault("dropped CTA barrier", "sm80", *dropped("bar.sync"), ANY_RACE),
    *fault("barrier at two instructions", "sm80", r"bar\.sync[^;]*;", FOR_ODD_AND_EVEN_WARPS, "divergence: another"),
    *fault("dropped wgmma wait", "sm90", *dropped("wgmma.wait_group"), "read too early: .* wgmma"),
    *fault("dropped load wait", "sm100", *dropped("tcgen05.wait::ld"), "too early: tensor memory"),
    *fault("dropped proxy fence", "sm90 sm100", *dropped("fence.proxy.async"), "missing fence"),
    *fault("buffer reused too early", "sm90", *dropped("cp.async.bulk.wait_group"), "reused too early: shared memory"),
    *wrong_stride("sm90"),
    *wrong_stride("sm100"),
    *fault("too many bytes", "sm90 sm100", BYTES, changed("add.s32", 16), "deadlock.* and 16 bytes"),
    *fault("too few bytes", "sm90 sm100", BYTES, changed("shr.u32", 1), "wrong byte count|not expected|too early"),
    *fault("global overrun", "sm80", r"(cp\.async\.cg\S* \[\S+\], \[\S+)\]", r"\1+16]", "out of bounds: .* global"),
    *fault("shared overrun", "sm80", r"(ldmatrix[^;]*\[\S+)\]", r"\1+262144]", "out of bounds: .* shared"),
    *fault("unknown instruction", "sm80 sm90 sm100", r"\bex2\.", "sin.", r"not simulated.*sin\.approx"),
]


@pytest.mark.parametrize(("family", "pattern", "replacement", "report"), FAULTS)
def test_a_planted_fault_is_caught(family, pattern, replacement, report):
    backend = Backend(family)
    backend.check(CASES[family])
    caught = pytest.raises((pytest.fail.Exception, RuntimeError), match=f"(?s){report}")
    with caught, simulator.editing(pattern, replacement):
        for _ in range(10):  # each in another order
            backend.check(CASES[family])
    with contextlib.suppress(ValueError):  # a kernel that read too early may have reported junk as bad index data
        heedful.check_errors()
