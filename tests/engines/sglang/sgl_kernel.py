"""Stands in for SGLang's compiled kernels, which PyPI has only for CUDA. Any name imports, and raises if called."""

import sys

sys.modules[f"{__name__}.speculative"] = sys.modules[__name__]


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **options):
        raise NotImplementedError(f"sgl_kernel.{name}")

    return missing
