"""Random mixes of all options. `--seeds 0:5000` runs more of them, and `--seeds 17` one."""

from harness.random_case import any_case, block_mask_case, long_cache_case, many_rows_case, prefix_tree_case


def test_random_mix(backend, seed):
    backend.check(any_case(seed, backend))


def test_random_mix_over_long_caches(gpu_backend, seed):
    gpu_backend.check(long_cache_case(seed, gpu_backend))


def test_random_mix_of_many_rows(gpu_backend, seed):
    gpu_backend.check(many_rows_case(seed, gpu_backend))


def test_random_mix_over_a_prefix_tree(backend, seed):
    backend.check(prefix_tree_case(seed, backend))


def test_random_mix_under_a_block_mask(backend, seed):
    backend.check(block_mask_case(seed, backend))
