"""Races that need one warp to fall far behind. A GPU seldom shows them, and the simulator does in a few orders."""

import pytest

from harness import E4M3, Backend, Case


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize("options", [{"dim": 64}, {"dim": 128, "softcap": 30.0}])
def test_an_item_keeps_its_stage_until_its_rows_are_stored(options):
    call = Backend("sm90").prepare(Case([(65, 16)] * 8, heads=8, kv_dtype=E4M3, **options))
    for _ in range(3):
        call.check()
