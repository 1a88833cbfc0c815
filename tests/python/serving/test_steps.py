"""One query for each sequence, with few or no options."""

import pytest

from harness import E4M3, Case, MlaCase

STEP = Case([(1, 1500), (1, 0), (1, 700)], heads=8, kv_heads=2, causal=True, k_form="paged")
DECODE = dict.fromkeys(("sm75", "sm80", "sm90"), "decode")


@pytest.mark.parametrize("k_form", ["batched", "paged"])
@pytest.mark.parametrize("batch", [1, 2, 3, 8, 31])
@pytest.mark.parametrize("len_k", [300, 2049])
def test_equal_sequences(backend, len_k, batch, k_form):
    backend.check_variant(STEP.but(lengths=[(1, len_k)] * batch, k_form=k_form), **DECODE)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("options", [{}, {"kv_dtype": E4M3, "k_scale": "bh", "v_scale": 0.5}, {"planned": True}])
def test_unequal_sequences(backend, dim, options):
    backend.check_variant(STEP.but(dim=dim, **options), **DECODE)


@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 3.0},
        {"alibi_slopes": "h"},
        {"bias": "bhk"},
        {"mask": "hk"},
        {"window": (40, 0), "sink_tokens": 2},
        {"chunk": 64},
    ],
    ids=",".join,
)
def test_an_option_takes_the_general_instance(gpu_backend, options):
    call = gpu_backend.prepare(STEP.but(**options))
    assert "general" in call.kernel
    call.check()


@pytest.mark.parametrize("options", [{"align": "start"}, {"scale": 0.0}, {"scale": -0.1}, {"window": (None, 3)}])
def test_options_next_to_it(backend, options):
    backend.check(STEP.but(**options))


@pytest.mark.parametrize("case", [STEP, MlaCase(STEP.lengths, heads=16, k_form="paged")], ids=["attention", "mla"])
@pytest.mark.parametrize(("name", "place"), [("seqlens_k", 2), ("page_table", (2, 40))])
def test_bad_index_data_is_still_found(backend, case, name, place):
    call = backend.prepare(case)
    call.options[name][place] = 2**30
    call.expect_bad_sequence(2, name)


def test_a_workspace_serves_calls_that_are_scheduled_otherwise(backend):
    calls = [
        backend.prepare(STEP.but(lengths=[(1, len_k)] * batch)) for batch, len_k in ((1, 3000), (5, 900), (2, 400))
    ]
    workspace = max((call.workspace for call in calls), key=len).clone()
    for call in calls * 2:
        call.invoke(call.attend, out=call.out, lse=call.lse, workspace=workspace)
        call.verify()
