"""heedful's functions in terms of the custom ops, for PyTorch to trace."""

from collections.abc import Iterable
from typing import Any

import torch

import heedful._torch.ops  # noqa: F401
from heedful._parts import Rotary

_PER_SEQUENCE = ("seqlens_q", "seqlens_k", "leftpad_k", "cache_rows")
_FACTORS = ("q_scale", "k_scale", "v_scale", "kv_scale", "out_scale")
_DIVISORS_OF_AN_APPEND = ("k_scale", "v_scale", "kv_scale")
_LARGEST_FACTOR = torch.finfo(torch.float32).max
_ROUNDS_TO_ZERO = 2.0**-150  # half of the least float32


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> Any:
    return _step(torch.ops.heedful.attention, torch.ops.heedful.attention_append, [q, k, v], options)


def mla_decode(
    q_latent: torch.Tensor, q_rope: torch.Tensor, kv_latent: torch.Tensor, k_rope: torch.Tensor, **options: Any
) -> Any:
    operands = [q_latent, q_rope, kv_latent, k_rope]
    return _step(torch.ops.heedful.mla_decode, torch.ops.heedful.mla_decode_append, operands, options)


def merge_states(outs: Iterable[torch.Tensor], lses: Iterable[torch.Tensor], **options: Any) -> Any:
    outs = list(outs)
    return _deliver_state(torch.ops.heedful.merge_states, [outs, list(lses)], _spread(options, outs[0]))


def apply_rotary(x: torch.Tensor, rotary: Rotary, *, out: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
    return _deliver(torch.ops.heedful.apply_rotary(x, **_spread({**options, "rotary": rotary}, x)), out, "out")


def append_kv(k_cache: torch.Tensor, v_cache: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> None:
    torch.ops.heedful.append_kv(
        k_cache, v_cache, k, v, **_spread(options, k, options.get("cu_seqlens_new"), appends=True)
    )


def _step(reading_op: Any, appending_op: Any, operands: list[torch.Tensor], options: dict[str, Any]) -> Any:
    append = options.pop("append", None)
    options = _spread(options, operands[0], options.get("cu_seqlens_q"), appends=append is not None)
    if append is None:
        return _deliver_state(reading_op, operands, options)
    return _deliver_state(appending_op, [*operands, *append], options)


def _spread(
    options: dict[str, Any], tokens: torch.Tensor, offsets: Any = None, *, appends: bool = False
) -> dict[str, Any]:
    """A function's options as those of its op. `tokens`, with its `offsets` if packed, tells the batch."""
    batch = tokens.shape[0] if offsets is None else len(offsets) - 1
    spread = {}
    for name, value in options.items():
        if value is None:
            continue
        if name in ("plan", "workspace"):
            raise ValueError(f"{name}: a traced call makes its own; leave it out under torch.compile")
        if name == "window":
            spread["window_left"], spread["window_right"] = value
        elif name == "rotary":
            for field, part in zip(Rotary._fields, value, strict=True):
                spread[f"rotary_{field}"] = _from_list(part, tokens)
        elif name == "splits" and not isinstance(value, int):
            spread["splits_per_sequence"] = _from_list(value, tokens)
        elif name == "out_dtype" and isinstance(value, str):
            spread[name] = getattr(torch, value)
        elif name in _FACTORS and not isinstance(value, torch.Tensor):
            spread[name] = _from_number(value, tokens, name, divides=appends and name in _DIVISORS_OF_AN_APPEND)
        elif name in _PER_SEQUENCE and isinstance(value, int):
            spread[name] = tokens.new_full((batch,), value, dtype=torch.int64)
        else:
            spread[name] = _from_list(value, tokens)
    return spread


def _from_number(value: float, like: torch.Tensor, name: str, *, divides: bool) -> torch.Tensor:
    """The library checks a factor only while it is a number."""
    if not abs(value) <= _LARGEST_FACTOR:
        raise ValueError(f"{name}: it must be finite as a float32")
    if divides and abs(value) <= _ROUNDS_TO_ZERO:
        raise ValueError(f"{name}: got 0; an append divides by it, so it must not be 0")
    return like.new_full((), value, dtype=torch.float32)


def _from_list(value: Any, like: torch.Tensor) -> Any:
    return torch.tensor(value, device=like.device) if isinstance(value, (list, tuple)) else value


def _deliver_state(op: Any, operands: list[Any], options: dict[str, Any]) -> Any:
    out, lse, return_lse = options.pop("out", None), options.pop("lse", None), options.pop("return_lse", False)
    if out is not None:
        options.setdefault("out_dtype", out.dtype)
    new_out, new_lse = op(*operands, **options, return_lse=return_lse or lse is not None)
    out, lse = _deliver(new_out, out, "out"), _deliver(new_lse, lse, "lse")
    return (out, lse) if return_lse else out


def _deliver(result: torch.Tensor, target: torch.Tensor | None, name: str) -> torch.Tensor:
    if target is None:
        return result
    if target.shape != result.shape or target.dtype != result.dtype:  # copy_ would broadcast and convert
        raise ValueError(
            f"{name}: got {target.dtype} {list(target.shape)}; expected {result.dtype} {list(result.shape)}"
        )
    return target.copy_(result)
