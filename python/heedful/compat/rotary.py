"""`flash_attn.layers.rotary` and `flash_attn.ops.triton.rotary`, on `heedful.apply_rotary`."""

from typing import Any

import torch

from heedful._parts import Rotary
from heedful._torch import api, call_renaming
from heedful.compat import _flash

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]

_NAMES = {"rotary.cos": "cos", "rotary.sin": "sin", "rotary": "cos", "positions": "seqlen_offsets", "out": "x"}


def apply_rotary(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    seqlen_offsets: int | torch.Tensor = 0,
    cu_seqlens: torch.Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> torch.Tensor:
    """Rotates `[batch, len, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens`. `conjugate` rotates back."""
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(f"x: got shape {list(x.shape)}; expected 4 axes, or 3 with cu_seqlens")
    batch, positions = _flash.batch_size(x, cu_seqlens), None
    is_tensor = isinstance(seqlen_offsets, torch.Tensor)
    starts: Any = seqlen_offsets if is_tensor else _flash.integer(seqlen_offsets, "seqlen_offsets")
    if is_tensor and starts.shape != (batch,):
        raise ValueError(f"seqlen_offsets: got shape {list(starts.shape)}; expected an int, or shape [{batch}]")
    if is_tensor or starts < 0 or cu_seqlens is not None:
        positions = _flash.token_positions(starts, x, cu_seqlens, advancing=True)
    else:  # A view of the tables costs no launch.
        cos, sin = cos[starts:], sin[starts:]
    cos, sin = (table.contiguous() if table.dtype == x.dtype else table.float().contiguous() for table in (cos, sin))
    rotary = Rotary(cos, -sin if conjugate else sin, bool(interleaved))
    return call_renaming(api().apply_rotary, _NAMES, x, rotary, positions=positions, out=x if inplace else None)


def apply_rotary_emb(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | torch.Tensor = 0,
    cu_seqlens: torch.Tensor | None = None,
    max_seqlen: int | None = None,
) -> torch.Tensor:
    """`apply_rotary`, with its arguments in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    cos_k: torch.Tensor | None = None,
    sin_k: torch.Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | torch.Tensor = 0,
    num_heads_q: int | None = None,
) -> torch.Tensor:
    """Rotates Q and K in place, in `[batch, len, 3, heads, dim]` or `[batch, len, heads + 2 * kv_heads, dim]`."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k = qkv.select(2, 0), qkv.select(2, 1)
    elif qkv.ndim == 4 and num_heads_q and (others := qkv.shape[2] - num_heads_q) > 0 and others % 2 == 0:
        q, k = qkv.narrow(2, 0, num_heads_q), qkv.narrow(2, num_heads_q, others // 2)
    else:
        raise ValueError(
            f"qkv: got shape {list(qkv.shape)} with num_heads_q={num_heads_q};"
            " expected [batch, len, 3, heads, dim] or [batch, len, num_heads_q + 2 * kv_heads, dim]"
        )
    for x, tables in ((q, (cos, sin)), (k, (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k))):
        apply_rotary(x, *tables, seqlen_offsets, interleaved=interleaved, inplace=True)
    return qkv


def apply_rotary_emb_kv_(
    kv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | torch.Tensor = 0,
) -> torch.Tensor:
    """Rotates K in place, in `[batch, len, 2, heads, dim]`."""
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv: got shape {list(kv.shape)}; expected [batch, len, 2, heads, dim]")
    apply_rotary(kv.select(2, 0), cos, sin, seqlen_offsets, interleaved=interleaved, inplace=True)
    return kv


def rotate_half(x: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
    """Turns each pair of channels by a right angle."""
    axis, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    first, second = x.unflatten(-1, shape).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False
) -> torch.Tensor:
    """The rotation in plain PyTorch, with gradients. The tables have a row for each token, and any batch axis."""
    cos, sin = (
        torch.stack([table, table], -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for table in (cos, sin)
    )
    turning, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
    return torch.cat([cos * turning + sin * rotate_half(turning, interleaved), rest], -1)


class RotaryEmbedding(torch.nn.Module):  # type: ignore[misc]
    """RoPE with tables that grow as needed; xPos with `scale_base`. Models subclass it and use its private names."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        pos_idx_in_fp32: bool = True,
        device: Any = None,
    ) -> None:
        if pos_idx_in_fp32 is not True:
            raise ValueError(f"pos_idx_in_fp32: got {pos_idx_in_fp32!r}, but positions are always FP32; leave it out")
        super().__init__()
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale_base, self.pos_idx_in_fp32 = scale_base, pos_idx_in_fp32
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        for name, buffer in (("inv_freq", self._compute_inv_freq(device)), ("scale", decay)):
            self.register_buffer(name, buffer, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached = self._cos_k_cached = self._sin_k_cached = self._cos_cached

    def _fractions(self, device: Any) -> torch.Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> torch.Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        if table is not None and seqlen <= self._seq_len_cached and (table.device, table.dtype) == (device, dtype):
            return
        # Casting the model rounds its buffers, which would spoil the angles of late positions.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies.to(device)
        tables, growth = (angles.cos(), angles.sin()), 1.0
        if self.scale is not None:
            growth = self.scale.to(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = ((table / growth).to(dtype) for table in tables)
        self._cos_cached, self._sin_cached = ((table * growth).to(dtype) for table in tables)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: torch.Tensor,
        kv: torch.Tensor | None = None,
        seqlen_offset: int | torch.Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Rotates in place. With `kv`, `qkv` is Q alone, and both are returned."""
        if max_seqlen is None and not isinstance(seqlen_offset, torch.Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("max_seqlen: got None; the first call with a tensor of offsets needs it")
        for_q = self._cos_cached, self._sin_cached
        cos_k, sin_k = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_q, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary(qkv, *for_q, seqlen_offset, interleaved=self.interleaved, inplace=True)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)
