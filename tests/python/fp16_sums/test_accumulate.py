"""accumulate="fp16". Only sm75 and sm80 make use of it; the other back ends must pass all the same."""

import math

import pytest
import torch

import heedful
from harness import BF16, E4M3, E5M2, FP16, FP32, Backend, Case, RotaryCase
from harness.random_case import fp16_sums_case

IMAGE = Case([(300, 333)] * 2, heads=4, kv_heads=2, dtype=FP16, accumulate="fp16")
PADDED = IMAGE.but(lengths=[(300, 333), (129, 1), (0, 50), (7, 0)])

in_both_types = pytest.mark.parametrize("data_type", [FP16, BF16])
in_both_kernels = pytest.mark.parametrize("kernel", [{}, {"sink_tokens": 1, "window": (10**6, None)}])


def uses_fp16_sums(backend):
    return backend.name in ("sm75", "sm80")


def test_the_kernel_is_named(backend):
    assert ("fp16 sums" in backend.prepare(IMAGE).kernel) == uses_fp16_sums(backend)


def test_random_mix_with_fp16_sums(backend, seed):
    backend.check(fp16_sums_case(seed, backend))


@in_both_types
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (40, 40), (80, 80), (72, 24), (16, 128), (3, 5)])
@pytest.mark.parametrize("causal", [False, True])
def test_dims(backend, data_type, dims, causal):
    backend.check(IMAGE.but(dim=dims[0], dim_v=dims[1], dtype=data_type, causal=causal))


@in_both_kernels
@pytest.mark.parametrize("lengths", [(100, 333), (33, 65)])
@pytest.mark.parametrize("last_wave", [0, 0.25, 0.5, 0.75, 1], ids="{}_of_the_sms".format)
def test_a_last_wave_that_is_divided_into_halves_or_quarters(backend, last_wave, lengths, kernel):
    heads = int((2 + last_wave) * backend.sms)
    backend.check(IMAGE.but(lengths=[lengths], heads=heads, kv_heads=1, **kernel))


@pytest.mark.parametrize("length", [1, 31, 33, 127, 128, 129, 256, 1000])
def test_padding_is_not_counted(backend, length):
    result = backend.check(IMAGE.but(lengths=[(length, length)]), q=0, v=1)
    assert (result.out == 1).all()
    assert result.lse[0, 0].item() == pytest.approx(math.log(length), abs=1e-3)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    "options",
    [
        {"mask": "bk"},
        {"mask": "hk", "causal": True},
        {"mask": "bqk"},
        {"window": (100, 30)},
        {"leftpad": [200, 3, 0, 9]},
        {"q_form": "varlen", "k_form": "varlen", "spare_rows": 3},
        {"k_form": "paged", "appended": [5, 1, 0, 0], "new_form": "varlen", "rotary": RotaryCase()},
        {"rotary": RotaryCase(width=24, interleaved=True, keys="all", positions="qk")},
        {"sm_margin": 100},
    ],
)
def test_options(backend, dim, options):
    backend.check(PADDED.but(dim=dim, **options))


@pytest.mark.parametrize("out_dtype", [FP32, E4M3, E5M2])
@pytest.mark.parametrize("dim", [64, 80, 128, 24])
def test_scaled_outputs(backend, out_dtype, dim):
    backend.check(IMAGE.but(dim=dim, out_dtype=out_dtype, out_scale=300.0))


@in_both_kernels
@pytest.mark.parametrize(
    ("data_type", "qk", "v"),
    [(FP16, 0, 4096), (FP16, 24, 1), (BF16, 0, 131072), (FP16, 0, 65504), (FP16, 256, 1), (BF16, 2.0**20, 2.0**-90)],
)
def test_sums_never_overflow(backend, data_type, qk, v, kernel):
    result = backend.check(Case([(140, 4096)], dtype=data_type, accumulate="fp16", **kernel), q=qk, k=qk, v=v)
    assert result.out[0, 0, 0].item() == pytest.approx(v, rel=3e-3)


@in_both_kernels
def test_probs_at_their_ceiling_do_not_overflow(backend, kernel):
    # Later keys score just under each growth that would make a kernel rescale.
    for growth in (5.99, 7.99):
        case = Case([(16, 512)], dtype=FP16, scale=math.log(2), accumulate="fp16", **kernel)
        values = backend.draw(case, q=0, k=0, v=65504)
        values.q[..., 0], values.k[128:, :, 0] = 1, growth
        backend.check(case, values)


@in_both_kernels
def test_each_block_has_its_own_range(backend, kernel):
    case = IMAGE.but(lengths=[(300, 700)], dtype=BF16, causal=True, **kernel)
    values = backend.draw(case)
    values.q.mul_(2.0**30)
    values.k.mul_(2.0**-30)
    values.k[128:256].mul_(2.0**-20)
    values.q[:128].mul_(2.0**-9)
    values.v[:384].mul_(2.0**-50)
    values.v[:, 1].mul_(2.0**60)
    backend.check(case, values)


@in_both_kernels
@pytest.mark.parametrize("scale", [1e4, 1e10, 1e28, -1e28, 1e-30, 0.0])
def test_extreme_scales(backend, scale, kernel):
    # Small integers make every dot product exact, so that the best keys tie exactly or win outright.
    random = backend.random()
    contents = {"q": random.integers(-2, 3, 140, 2, 64), "k": random.integers(-2, 3, 400, 2, 64)}
    backend.check(IMAGE.but(lengths=[(140, 400)], heads=2, dim=64, scale=scale, causal=True, **kernel), **contents)


@in_both_types
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_real_nan_shows_and_spreads_no_further(backend, data_type, poison):
    q, k, v = backend.random().normal(3, 1, 200, 3, 64, dtype=data_type)
    clean = heedful.attention(q, k, v, accumulate="fp16", backend=backend.name)
    q[0, 5, 0, 9], k[0, 150, 1, 9], v[0, 150, 2, 9] = math.nan, math.nan, poison
    out = heedful.attention(q, k, v, accumulate="fp16", backend=backend.name)
    poisoned = torch.zeros_like(out, dtype=torch.bool)
    poisoned[0, 5, 0] = poisoned[0, :, 1] = poisoned[0, :, 2, 9] = True
    assert torch.equal(~out.isfinite(), poisoned)
    torch.testing.assert_close(out[~poisoned], clean[~poisoned], atol=4e-3, rtol=0)


def test_a_sequence_does_not_depend_on_its_neighbours(backend):
    backend.check_each_sequence_alone(PADDED.but(q_form="varlen", k_form="varlen", batch_invariant=True))


def test_a_bad_page_poisons_its_sequence_alone(backend):
    call = backend.prepare(IMAGE.but(k_form="paged"))
    call.options["page_table"][1, 3] = 10**6
    call.expect_bad_sequence(1, "page_table")


def test_a_bad_length_poisons_its_sequence_alone(backend):
    call = backend.prepare(PADDED)
    call.options["seqlens_k"][0] = 334
    call.expect_bad_sequence(0, "seqlens_k")


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_bad_offsets_poison_everything(gpu_backend, name):
    call = gpu_backend.prepare(PADDED.but(q_form="varlen", k_form="varlen"))
    call.options[name][2] = -(2**31)
    call.memory.remember()
    gpu_backend.expect_bad_index_data(call.launch, f"^{name}")
    assert call.collect()[0].out.isnan().all()
    call.complain(call.memory.stray_writes())


def test_a_stale_plan_is_bad_index_data(backend):
    call = backend.prepare(PADDED.but(planned=True))
    call.check()
    call.options["seqlens_k"][0] = 300
    call.expect_bad_sequence(0, "plan")


def test_a_graph_replays_with_other_lengths(backend):
    case = PADDED.but(q_tokens=300, k_tokens=400)
    captured = backend.prepare(case)
    replay = backend.capture(captured.launch)
    backend.prepare(case.but(lengths=[(1, 400), (299, 130), (20, 0), (0, 0)])).check_by_replay(captured, replay)


@pytest.mark.parametrize(
    ("options", "complaint"), [({"dim": 160}, "^accumulate: .* dim of 160"), ({"splits": 2}, "^splits: ")]
)
def test_what_the_kernel_lacks_is_refused(gpu_backend, options, complaint):
    if uses_fp16_sums(gpu_backend):
        with pytest.raises(ValueError, match=complaint):
            gpu_backend.prepare(IMAGE.but(**options))
    else:
        gpu_backend.check(IMAGE.but(**options))


@pytest.mark.gpu("sm75")
def test_turing_names_its_way_to_bfloat16():
    q = torch.zeros(1, 1, 1, 64, dtype=BF16, device=Backend("sm75").device)
    with pytest.raises(TypeError, match=r'^q: got bfloat16.*accumulate="fp16"'):
        heedful.attention(q, q, q, backend="sm75")
