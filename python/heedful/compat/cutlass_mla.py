"""SGLang's call of CUTLASS's MLA decoding."""

import torch

from heedful._torch import api, call_renaming, number
from heedful.compat import _flash

__all__ = ["cutlass_mla_decode", "cutlass_mla_get_workspace_size"]

_NAMES = {
    "q_latent": "q_nope",
    "q_rope": "q_pe",
    "kv_latent": "kv_c_and_k_pe_cache",
    "k_rope": "kv_c_and_k_pe_cache",
    "seqlens_k": "seq_lens",
    "scale": "sm_scale",
    "splits": "num_kv_splits",
}


def cutlass_mla_decode(
    q_nope: torch.Tensor,
    q_pe: torch.Tensor,
    kv_c_and_k_pe_cache: torch.Tensor,
    seq_lens: torch.Tensor,
    page_table: torch.Tensor,
    workspace: torch.Tensor,
    sm_scale: float,
    num_kv_splits: int = 1,
) -> torch.Tensor:
    """The queries are `[batch, heads, 512]` and `[batch, heads, 64]`, and the cache `[pages, page_size, 576]`.

    A `num_kv_splits` of 0 or less leaves the number of splits to heedful.
    """
    for name, q in (("q_nope", q_nope), ("q_pe", q_pe)):
        if q.ndim != 3:
            raise ValueError(f"{name}: got shape {list(q.shape)}; expected [batch, heads, dim]")
    latent, rope = kv_c_and_k_pe_cache.tensor_split([q_nope.shape[-1]], -1)
    splits = _flash.positive_or_none(num_kv_splits, "num_kv_splits")
    scale, lengths = number(sm_scale, "sm_scale"), _flash.first_rows(seq_lens, q_nope.shape[0])
    options = {"scale": scale, "page_table": page_table, "seqlens_k": lengths, "splits": splits}
    return call_renaming(api().mla_decode, _NAMES, q_nope[:, None], q_pe[:, None], latent, rope, **options)[:, 0]


def cutlass_mla_get_workspace_size(
    max_seq_len: int, num_batches: int, sm_count: int = 0, num_kv_splits: int = 1
) -> int:
    """0: the need depends on the heads, which are not given here, so each call asks PyTorch's allocator instead."""
    return 0
