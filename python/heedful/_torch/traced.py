"""heedful's functions in terms of the custom ops, for PyTorch to trace."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from heedful import _native
from heedful._frameworks.numbers import integer, real, window_bounds
from heedful._frameworks.torch_gradients import needs_gradients
from heedful._parts import Rotary
from heedful._torch.ops import TUPLES

_KINDS = {
    name: kind
    for function in ("attention", "mla_decode", "merge_states", "apply_rotary", "append_kv", "append_records")
    for name, kind in _native.parameters(function).items()
}
_DIVISORS_OF_AN_APPEND = ("k_scale", "v_scale", "kv_scale")
_MAX_FACTOR = torch.finfo(torch.float32).max
_MIN_DIVISOR = torch.finfo(torch.float32).smallest_normal


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> Any:
    return _step(torch.ops.heedful.attention, torch.ops.heedful.attention_append, [q, k, v], options)


def mla_decode(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor | None,
    kv_latent: torch.Tensor,
    k_rope: torch.Tensor | None,
    **options: Any,
) -> Any:
    operands = [q_latent, q_rope, kv_latent, k_rope]
    return _step(torch.ops.heedful.mla_decode, torch.ops.heedful.mla_decode_append, operands, options)


def merge_states(outs: Iterable[torch.Tensor], lses: Iterable[torch.Tensor], **options: Any) -> Any:
    outs = list(outs)
    return _deliver_state(torch.ops.heedful.merge_states, [outs, list(lses)], _spread(options, outs[0]))


def apply_rotary(x: torch.Tensor, rotary: Rotary, *, out: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
    return _deliver(torch.ops.heedful.apply_rotary(x, **_spread({**options, "rotary": rotary}, x)), out, "out")


def append_kv(k_cache: torch.Tensor, v_cache: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> None:
    torch.ops.heedful.append_kv(k_cache, v_cache, k, v, **_spread(options, k, appends=True))


def append_records(
    records: torch.Tensor, latent: torch.Tensor, rope: torch.Tensor | None = None, **options: Any
) -> None:
    torch.ops.heedful.append_records(records, latent, rope, **_spread(options, latent))


def _step(reading_op: Any, appending_op: Any, operands: list[Any], options: dict[str, Any]) -> Any:
    append = options.pop("append", None)
    options = _spread(options, operands[0], appends=append is not None)
    if append is None:
        return _deliver_state(reading_op, operands, options)
    return _deliver_state(appending_op, [*operands, *append], options)


def _spread(options: dict[str, Any], like: torch.Tensor, *, appends: bool = False) -> dict[str, Any]:
    """A function's options as those of its op, with new tensors on the device of `like`."""
    spread: dict[str, Any] = {}
    for name, value in options.items():
        if value is None:
            continue
        kind = _KINDS.get(name)
        if kind == "memory":
            raise ValueError(f"{name}: a traced call makes its own; leave it out under torch.compile")
        if kind == "window":
            for side, bound in zip(("left", "right"), window_bounds(value, name), strict=True):
                spread[f"window_{side}"] = None if bound is None else _integer(bound, name)
        elif kind in TUPLES:
            spread.update(_spread_tuple(name, value, like))
        elif kind == "splits" and _has_axes(value):
            spread["splits_per_sequence"] = _indices(value, like, name)
        elif kind in ("integer", "splits"):
            spread[name] = _integer(value, name)
        elif kind == "indices":
            spread[name] = _indices(value, like, name)
        elif kind == "real" and isinstance(value, torch.Tensor):
            if needs_gradients(value):
                raise ValueError(f"{name}: it requires gradients, but a traced call takes it as a number; detach it")
            spread[name] = real(value, name)
        elif kind == "dtype" and isinstance(value, str):
            spread[name] = getattr(torch, value)
        elif kind == "factor" and not isinstance(value, torch.Tensor):
            spread[name] = _from_number(value, like, name, divides=appends and name in _DIVISORS_OF_AN_APPEND)
        else:
            spread[name] = value
    return spread


def _spread_tuple(name: str, value: Any, like: torch.Tensor) -> dict[str, Any]:
    group, kinds = TUPLES[name]
    if not isinstance(value, tuple) or len(value) != len(group._fields):
        raise TypeError(f"{name}: got {type(value).__name__}; expected a heedful.{group.__name__}")
    return {
        f"{name}_{field}": part if part is None or field in kinds else _indices(part, like, f"{name}.{field}")
        for field, part in zip(group._fields, value, strict=True)
    }


def _from_number(value: float, like: torch.Tensor, name: str, *, divides: bool) -> torch.Tensor:
    """The library cannot check a factor that has become a tensor, so its checks of a number are made here."""
    if not abs(value) <= _MAX_FACTOR:
        raise ValueError(f"{name}: it must be finite as a float32")
    if divides and abs(value) < _MIN_DIVISOR:
        raise ValueError(f"{name}: an append divides by it, so it must be neither 0 nor subnormal")
    return like.new_full((), value, dtype=torch.float32)


def _integer(value: Any, name: str) -> Any:
    return value if isinstance(value, torch.SymInt) else integer(value, name)


def _has_axes(value: Any) -> bool:
    return isinstance(value, (list, tuple, range)) or (isinstance(value, (torch.Tensor, np.ndarray)) and value.ndim > 0)


def _indices(value: Any, like: torch.Tensor, name: str) -> torch.Tensor:
    """One integer becomes a tensor with no axes, which the library takes for every sequence or token."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ndarray):
        return torch.as_tensor(value, device=like.device)
    if _has_axes(value):
        return torch.tensor(_integers(value, name), dtype=torch.int64, device=like.device)
    return like.new_full((), _integer(value, name), dtype=torch.int64)


def _integers(values: Any, name: str) -> Any:
    listed = isinstance(values, (list, tuple, range))
    return [_integers(value, name) for value in values] if listed else _integer(values, name)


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
