"""Random mixes of all options. `--seeds 0:5000` runs more of them, and `--seeds 17` one."""

from harness.random_case import mla_case


def test_random_mla_mix(backend, seed):
    backend.check(mla_case(seed, backend))
