"""A mask or bias that shows each sequence one run of keys is taken as lengths would be."""

import math

import pytest
import torch

from harness import BF16, FP16, FP32, Case

KEYS = 1100
PROMPTS = Case([(300, KEYS)] * 3, heads=4, dim=128, mask="bk")
FORMS = {"mask": {}} | {str(dtype): {"mask": None, "bias": "bk", "bias_dtype": dtype} for dtype in (FP32, BF16, FP16)}


def showing(runs, keys=KEYS):
    begins, ends = torch.tensor(runs).T[:, :, None]
    return (torch.arange(keys) >= begins) & (torch.arange(keys) < ends)


def contents_of(case, visible, bias):
    visible = visible[:, None, None]
    return {"mask": visible} if case.mask else {"bias": torch.where(visible, bias, -math.inf)}


def padded(backend, case, visible, bias=0.0):
    if backend.name == "sm75":
        pytest.skip("Turing has no sparse prefill kernel")
    call = backend.prepare(backend.on_few_sms(case), **contents_of(case, visible, bias))
    assert ", or " in call.kernel, call.kernel
    return call


def check_without_hidden_keys(call, visible):
    """A sparse kernel would read the hidden keys of a square that is partly shown."""
    call.v[~visible.to(call.v.device).expand(call.v.shape[:2])] = math.nan
    call.check()


RUNS = {
    "right": [(0, 129), (0, KEYS), (0, 640)],
    "left": [(1099, KEYS), (31, KEYS), (512, KEYS)],
    "both": [(130, 131), (95, 1025), (200, 250)],
    "empty": [(0, 0), (0, 77), (0, 0)],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("runs", RUNS.values(), ids=RUNS)
def test_no_hidden_key_is_read(gpu_backend, form, runs):
    check_without_hidden_keys(padded(gpu_backend, PROMPTS.but(**form), showing(runs)), showing(runs))


OPTIONS = {
    "causal": {"causal": True, "kv_heads": 2},
    "window": {"window": (900, 40), "dim": 64},
    "sink tokens": {"window": (900, None), "sink_tokens": 20, "kv_heads": 1},
    "softcap": {"softcap": 20.0},
    "bias too": {"bias": "hk"},
    "scales": {"k_scale": "bh", "v_scale": "bh"},
    "dim 64": {"dim": 64},
    "dim 256": {"dim": 256, "heads": 2},
}


@pytest.mark.parametrize("changes", OPTIONS.values(), ids=OPTIONS)
def test_beside_other_options(gpu_backend, changes):
    visible = showing([(900, KEYS), (95, 1025), (0, 250)])
    check_without_hidden_keys(padded(gpu_backend, PROMPTS.but(**changes), visible), visible)


def test_one_run_for_all_sequences(gpu_backend):
    visible = showing([(40, 700)])
    check_without_hidden_keys(padded(gpu_backend, PROMPTS.but(mask="k"), visible), visible)


def test_more_sequences_than_are_sorted_together(gpu_backend):
    batch = gpu_backend.sized(cpu=70, gpu=1030)
    visible = showing([(0, 1 + index * 37 % 11 * 12) for index in range(batch)], keys=128)
    case = PROMPTS.but(lengths=[(128, 128)] * batch, heads=2)
    check_without_hidden_keys(padded(gpu_backend, case, visible), visible)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("hole", [1, 128, 698])
def test_one_hole_in_a_run(gpu_backend, form, hole):
    visible = showing([(0, 129), (0, 700), (512, KEYS)])
    visible[1, hole] = False
    call = padded(gpu_backend, PROMPTS.but(**form), visible)
    call.v[1, hole] *= 512
    call.values.v[KEYS + hole] *= 512
    call.v[0, 256:] = math.nan
    call.check()


@pytest.mark.parametrize("form", list(FORMS.values())[1:], ids=list(FORMS)[1:])
def test_a_bias_inside_a_run_still_counts(gpu_backend, form):
    bias = torch.zeros(KEYS)
    bias[128:256] = 3.0
    bias[640] = 5.0
    padded(gpu_backend, PROMPTS.but(**form), showing(RUNS["both"]), bias).check()


def test_each_replay_looks_at_the_tensor_anew(gpu_backend):
    captured = padded(gpu_backend, PROMPTS, showing(RUNS["right"]))
    captured.check()
    replay = gpu_backend.capture(captured.launch)
    for visible in (showing(RUNS["left"]), showing(RUNS["both"]) | showing(RUNS["empty"]), showing(RUNS["both"])):
        padded(gpu_backend, PROMPTS, visible).check_by_replay(captured, replay)


STEPS = Case([(1, KEYS)] * 3, heads=4, kv_heads=2, mask="bk")
STEP_OPTIONS = {
    "plain": {},
    "drafts": {"lengths": [(3, KEYS)] * 3, "causal": True},
    "splits": {"splits": 4},
    "window": {"window": (700, 0)},
    "dim 512": {"dim": 512},
    "bias too": {"bias": "hk"},
} | FORMS


def trimmed(backend, case, visible, bias=0.0):
    """Batch invariance keeps a tensor from being sorted into squares."""
    call = backend.prepare(case.but(batch_invariant=case.splits is None), **contents_of(case, visible, bias))
    assert call.kernel.startswith("decode"), call.kernel
    return call


@pytest.mark.parametrize("changes", STEP_OPTIONS.values(), ids=STEP_OPTIONS)
@pytest.mark.parametrize("runs", RUNS.values(), ids=RUNS)
def test_a_step_reads_no_hidden_key(gpu_backend, changes, runs):
    check_without_hidden_keys(trimmed(gpu_backend, STEPS.but(**changes), showing(runs)), showing(runs))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_step_with_holes_and_biases_in_its_run(gpu_backend, form):
    visible = showing(RUNS["left"])
    visible[1, 32] = visible[2, 1098] = False
    bias = torch.zeros(KEYS)
    bias[640] = 5.0
    call = trimmed(gpu_backend, STEPS.but(**form), visible, bias)
    call.v[1, 32] = call.v[2, 1098] = 4096
    call.check()


def test_a_step_with_sink_tokens(gpu_backend):
    trimmed(gpu_backend, STEPS.but(window=(300, 0), sink_tokens=100), showing([(0, 900), (50, KEYS), (0, 20)])).check()
