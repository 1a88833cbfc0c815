"""Races that need one warp to fall far behind. A GPU seldom shows them, and the simulator does in a few orders."""

import pytest

from harness import E4M3, FP16, Backend, Case, MlaCase, simulator


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize("options", [{"dim": 64}, {"dim": 128, "softcap": 30.0}])
def test_an_item_keeps_its_stage_until_its_rows_are_stored(options):
    call = Backend("sm90").prepare(Case([(65, 16)] * 8, heads=8, kv_dtype=E4M3, **options))
    for _ in range(3):
        call.check()


@pytest.mark.gpu("sm90")
@pytest.mark.skipif(not simulator.IS_LOADED, reason="needs the simulator, to edit the kernel")
@pytest.mark.parametrize(
    "case", [MlaCase([], heads=16, dtype=FP16), Case([], heads=47, kv_heads=1)], ids=["mla", "decode"]
)
def test_partials_are_combined_if_no_cta_sees_the_others_arrive(case):
    call = Backend("sm90").prepare(case.but(lengths=[(1, 1500), (1, 100)]))
    usual = call.check()
    with simulator.editing(r"ld\.acquire\.gpu\.global\.u64 (%\w+), [^;]*;", r"mov.u64 \1, 0;"):
        for _ in range(3):
            assert call.check().same_bits(usual)
