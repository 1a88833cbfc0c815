"""The private names of `flash_attn.flash_attn_interface` that other libraries import.

diffusers and ring attention call the wrappers, and xformers the extension. Each forward function returns the output,
the LSE, and the mask and random state of a dropout, which are placeholders.
"""

from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from heedful.compat import _flash, flash_attn

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
    "flash_attn_gpu",
]

_Results = tuple[torch.Tensor, ...]


def _flash_attn_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    return_softmax: bool,
) -> _Results:
    scoring = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    return _four(flash_attn.flash_attn_func(q, k, v, dropout_p, *scoring, return_attn_probs=True), return_softmax)


def _flash_attn_varlen_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    return_softmax: bool = False,
    block_table: torch.Tensor | None = None,
    leftpad_k: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    zero_tensors: bool = False,
) -> _Results:
    for name, given in (("leftpad_k", leftpad_k is not None), ("zero_tensors", zero_tensors)):
        if given:
            raise ValueError(f"{name}: heedful's drop-in does not have it; leave it out")
    options = _flash.scoring(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options.update(_flash.varlen_options(cu_seqlens_q, cu_seqlens_k, max_seqlen_q), alibi_slopes=alibi_slopes)
    return _four(flash_attn.attend_varlen(q, k, v, dropout_p, True, block_table, seqused_k, options), return_softmax)


def _four(results: _Results, return_softmax: bool) -> _Results:
    if return_softmax:
        raise ValueError("return_softmax: it needs dropout, which heedful does not have; pass False")
    return *results, results[0].new_empty(2, dtype=torch.int64)


def _backward(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "flash_attn is heedful's drop-in here, which has no backward pass; install the real one to train"
    )


def _fwd(q: Any, k: Any, v: Any, out: torch.Tensor | None, alibi_slopes: Any, /, *rest: Any) -> _Results:
    *scoring, return_softmax, _generator = rest
    return _into(out, _flash_attn_forward(q, k, v, *scoring, alibi_slopes, return_softmax))  # type: ignore[call-arg]


def _varlen_fwd(q: Any, k: Any, v: Any, out: torch.Tensor | None, /, *rest: Any) -> _Results:
    (
        cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes, max_seqlen_q, max_seqlen_k,
        dropout_p, scale, zero_tensors, causal, left, right, softcap, return_softmax, _generator,
    ) = rest  # fmt: skip
    results = _flash_attn_varlen_forward(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, scale, causal, left, right,
        softcap, alibi_slopes, return_softmax, block_table, leftpad_k, seqused_k, zero_tensors,
    )  # fmt: skip
    return _into(out, results)


def _into(out: torch.Tensor | None, results: _Results) -> _Results:
    return results if out is None else (out.copy_(results[0]), *results[1:])


_wrapped_flash_attn_forward, _wrapped_flash_attn_varlen_forward = _flash_attn_forward, _flash_attn_varlen_forward
_flash_attn_backward = _flash_attn_varlen_backward = _backward
_wrapped_flash_attn_backward = _wrapped_flash_attn_varlen_backward = _backward
flash_attn_gpu = SimpleNamespace(fwd=_fwd, varlen_fwd=_varlen_fwd, bwd=_backward, varlen_bwd=_backward)
