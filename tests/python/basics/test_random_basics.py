"""Random uniform and ragged batches. `--seeds 0:5000` runs more of them, and `--seeds 17` one."""

from harness.random_case import basic_case, short_keys_case


def test_random_basic_case(backend, seed):
    backend.check(basic_case(seed, backend))


def test_random_short_keys(gpu_backend, seed):
    gpu_backend.check(short_keys_case(seed, gpu_backend))
