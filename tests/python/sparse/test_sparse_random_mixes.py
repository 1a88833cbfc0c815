"""Random mixes of the options that skip keys. `--seeds 0:5000` runs more of them, and `--seeds 17` one."""

from harness.random_case import padded_case
from harness.random_sparse_case import (
    key_lists_case,
    key_ranges_case,
    listed_squares_case,
    records_case,
    sparse_mla_case,
)


def test_random_mix_with_key_ranges(backend, seed):
    backend.check(key_ranges_case(seed, backend))


def test_random_mix_with_a_block_mask(backend, seed):
    backend.check(listed_squares_case(seed, backend))


def test_random_mix_with_key_lists(backend, seed):
    backend.check(key_lists_case(seed, backend))


def test_random_mix_of_sparse_mla(backend, seed):
    backend.check(sparse_mla_case(seed, backend))


def test_random_mix_over_records(backend, seed):
    backend.check(records_case(seed, backend))


def test_random_mix_with_key_padding(gpu_backend, seed):
    gpu_backend.check(padded_case(seed, gpu_backend))
