"""Sums over more keys than one accumulator may take. Tensor cores truncate, which latents with a mean show first."""

import pytest

from harness import BF16, E4M3, FP16, MlaCase


@pytest.mark.parametrize("options", [{}, {"dim_v": 256}, {"dtype": BF16, "kv_dtype": E4M3}, {"dtype": E4M3}])
def test_without_splits(backend, options):
    lengths = [(1, backend.sized(cpu=2**15 + 70, gpu=2**19 + 70)), (1, 100)]
    backend.check_with_mean(MlaCase(lengths, heads=4, dtype=FP16, k_form="paged", splits=1).but(**options))


@pytest.mark.parametrize("heads", [16, 64, 128])
@pytest.mark.parametrize("sms", [1, 4])
def test_few_sms_with_many_keys_each(gpu_backend, sms, heads):
    gpu_backend.require_hardware()
    case = MlaCase([(1, 2**19), (1, 2**15 + 1), (1, 50)], heads=heads, dtype=FP16, k_form="paged", page_size=64)
    spare = gpu_backend.sms - max(sms, 2 if gpu_backend.name == "sm100" else 1)
    gpu_backend.check_with_mean(case.but(sm_margin=spare))
