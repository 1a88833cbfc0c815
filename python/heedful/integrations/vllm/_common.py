"""What the back ends for attention and for MLA have in common."""

from __future__ import annotations

from typing import Any

import torch
import vllm
from vllm.platforms import current_platform
from vllm.v1.attention.backend import MultipleOf

import heedful

# FP32 runs on the CPU alone; each layer asks the library about its own device as it is built.
DTYPES = [torch.float16, torch.bfloat16, torch.float32]
PLAIN_CACHES = {"auto": None, "float16": torch.float16, "bfloat16": torch.bfloat16}
# vLLM allocates these caches as bytes.
FP8_CACHES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
RECORDS = {"fp8_ds_mla": torch.float8_e4m3fn}
# Earlier releases give a back end its key lists and image spans in other ways, so there those are refused.
IS_RECENT: bool = vllm.__version_tuple__[:2] >= (0, 36)


class Capabilities:
    supported_dtypes = DTYPES

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        # Any size works, but smaller pages are slower.
        return [MultipleOf(16)]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class TrialStep:
    """The shapes of a one-token step. A layer has them explained, so that a refusal comes at start-up."""

    def __init__(self, kv_cache_dtype: str) -> None:
        self._index = torch.ones(1, dtype=torch.int32, device=current_platform.device_type)
        self.device = self._index.device
        self.options = {"page_table": self._index[None], "seqlens_k": self._index}
        # vLLM builds a model with its type as PyTorch's default.
        self._dtype = torch.get_default_dtype()
        self._cache_dtype = (PLAIN_CACHES | FP8_CACHES | RECORDS)[kv_cache_dtype] or self._dtype

    def queries(self, *shape: int) -> heedful.Placeholder:
        return heedful.Placeholder((1, 1, *shape), self._dtype, like=self._index)

    def cache(self, *shape: int) -> heedful.Placeholder:
        return heedful.Placeholder((1, 16, *shape), self._cache_dtype, like=self._index)
