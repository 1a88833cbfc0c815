"""The peers of the rows that skip keys: FlexAttention for masks, and FlashMLA's sparse kernels for top-k."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from heedful._frameworks.base import Array
from heedful._measure.case import Case, by_token
from heedful._measure.device import Call, require

FLASH_MLA_HEADS = 64  # Its sparse kernels take multiples of this.


def compiled(function: Callable[..., Array]) -> Callable[..., Array]:
    import torch

    torch.compiler.reset()  # Each row compiles anew, and PyTorch stops doing so after a few.
    result: Callable[..., Array] = torch.compile(function, fullgraph=True, dynamic=False)
    return result


def flex(module: Any, copies: Sequence[Case]) -> list[Call]:
    case, workload = copies[0], copies[0].workload
    _, len_q, len_k = workload.sequences[0]
    require(workload.is_uniform and len_q == len_k and workload.page_size is None, "only whole prompts of one length")
    rule = workload.visibility(len_k).rule(case.device.upload)
    mask = module.create_block_mask(lambda _b, _h, q, k: rule(q, k), None, None, len_q, len_k, case.device.kind)
    attend = compiled(module.flex_attention)

    def call(*tensors: Array) -> Array:
        heads_first = (x.transpose(1, 2) for x in tensors)
        return attend(*heads_first, block_mask=mask, enable_gqa=workload.heads != workload.kv_heads).transpose(1, 2)

    return [partial(call, *copy.tensors) for copy in copies]


def flash_mla(module: Any, copies: Sequence[Case]) -> list[Call]:
    """The queries are padded to its heads beforehand, which is not timed."""
    workload, slots = copies[0].workload, copies[0].arrays["key_lists"].indices
    plan, _ = module.get_mla_metadata()

    def decode(q: Array, records: Array) -> Array:
        options = {"softmax_scale": workload.score_scale, "is_fp8_kvcache": True, "indices": slots}
        out = module.flash_mla_with_kvcache(q, records, None, None, workload.dim_v, plan, **options)[0]
        return out[..., : workload.heads, :]

    def prefill(q: Array, keys: Array) -> Array:
        out = module.flash_mla_sparse_fwd(q, keys, slots.view(len(q), 1, -1), workload.score_scale, workload.dim_v)[0]
        return out[..., : workload.heads, :]

    def prepare(case: Case) -> Call:
        q, keys, _ = case.tensors
        padded = q.new_zeros((*q.shape[:-2], workload.heads + -workload.heads % FLASH_MLA_HEADS, workload.head_dim))
        padded[..., : workload.heads, :] = q
        if case.records is None:
            return partial(prefill, by_token(padded), by_token(keys))
        return partial(decode, padded, case.records[:, :, None])

    return [prepare(copy) for copy in copies]
