"""What is particular to Blackwell's MLA kernel: it runs only when named, and refuses by name what it lacks."""

import pytest

import heedful
from harness import E4M3, FP32, V3_2, Backend, Case, ExtraCacheCase, ListsCase, MlaCase, simulator
from heedful._measure.torch_device import TorchDevice
from heedful.cli import check, main

pytestmark = pytest.mark.gpu("sm100")

SM100 = Backend("sm100")
STEP = MlaCase([(1, 200)])


def test_it_is_never_the_default(monkeypatch):
    monkeypatch.delenv("HEEDFUL_BACKEND", raising=False)
    call = SM100.prepare(STEP)
    if any(info.name == "sm80" and info.built for info in heedful.backends()):
        assert call.invoke(call.explain, backend=None).backend == "sm80"
    else:
        with pytest.raises(ValueError, match="sm100: runs only when named"):
            call.invoke(call.explain, backend=None)
    monkeypatch.setenv("HEEDFUL_BACKEND", "sm100")
    assert call.invoke(call.explain, backend=None).backend == "sm100"


def test_it_refuses_attention():
    with pytest.raises(ValueError, match=r"^backend: got sm100, .* mla_decode alone"):
        SM100.prepare(Case([(1, 200)]))


@pytest.mark.parametrize(
    "options",
    [
        {"key_lists": ListsCase(8)},
        {"extra_cache": ExtraCacheCase(ListsCase(8))},
        {"cache_format": V3_2},
        {"dim": 0},
    ],
    ids=",".join,
)
def test_it_refuses_what_sparse_models_need(options):
    with pytest.raises(ValueError, match="sm100"):
        SM100.prepare(STEP.but(**options))


@pytest.mark.parametrize("options", [{"window": (127, 0)}, {"sink_logits": FP32}], ids=",".join)
def test_it_never_ignores_an_option(options):
    SM100.check_unless_refused(STEP.but(**options), "sm100")


def test_it_refuses_packing():
    q = SM100.random().normal(1, 64, 1, 64, dtype=SM100.half)
    with pytest.raises(ValueError, match=r"^backend: got sm100, .* use sm80 for packing"):
        heedful.pack_q(q, backend="sm100")


def test_it_needs_two_sms():
    sms = next(info for info in heedful.devices() if info.compute_capability == 100).processors
    call = SM100.prepare(STEP)
    call.options["sm_margin"] = sms - 2
    call.check()
    with pytest.raises(ValueError, match=r"^sm_margin: .* needs two"):
        call.invoke(call.attend, sm_margin=sms - 1)


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({}, "mla 2-CTA bfloat16"),
        ({"k_form": "paged", "page_size": 24}, "mla 2-CTA bfloat16"),
        ({"k_form": "paged", "page_size": 4}, "mla 2-CTA bfloat16 gathered"),
        ({"kv_dtype": E4M3}, "mla 2-CTA bfloat16 gathered"),
        ({"dtype": E4M3}, "mla 2-CTA fp8"),
    ],
)
def test_explain_names_the_way_of_loading(options, kernel):
    assert SM100.prepare(STEP.but(**options)).kernel.removesuffix(", split-KV") == kernel


def test_heedful_check_runs_every_way_of_loading(monkeypatch, capsys):
    if simulator.IS_LOADED:
        monkeypatch.setattr(check, "open_gpu", TorchDevice)
        monkeypatch.setitem(check.DTYPES, "cuda", ("bfloat16",))  # a sample build has no other
    assert main(["check", "--backend", "sm100"]) == 0
    report = capsys.readouterr().out.replace(", split-KV", "")
    for kernel in ("bfloat16", "bfloat16 gathered", "fp8"):
        assert f"mla 2-CTA {kernel}\n" in report
