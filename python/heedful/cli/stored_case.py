"""The attention problem that a file and the options of `heedful run` describe."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from heedful._frameworks.base import numpy_dtype
from heedful._measure.case import Case, Tensors
from heedful._measure.device import Device
from heedful._measure.reference import BOUNDS
from heedful._measure.workload import Workload
from heedful.cli.common import UsageError
from heedful.cli.tensor_files import TensorFile, read_tensor_file

FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
SETTINGS: dict[str, Callable[[str], Any]] = {
    "causal": FLAGS.__getitem__,
    "scale": float,
    "window": int,
    "softcap": float,
}
"""The options that a file may set too, each with what parses it."""


def load_case(path: Path, arguments: argparse.Namespace, device: Device) -> tuple[Case, list[str]]:
    """Also returns the names of the file's entries that play no part."""
    settings = {name: getattr(arguments, name) for name in SETTINGS}
    left_open = [name for name, value in settings.items() if value is None]
    file = read_tensor_file(path, [*Tensors._fields, *SCORE_TENSORS, *left_open])
    if not set(Tensors._fields) <= set(file.names):
        raise UsageError(f"expected tensors named q, k and v, but it holds {', '.join(sorted(file.names)) or 'none'}")
    settings |= {name: _stored_setting(file, name) for name in left_open}

    q, k, v = (_prepared(name, file.tensors[name], arguments) for name in Tensors._fields)
    batch, len_q, heads, dim = q.shape
    _, len_k, kv_heads, dim_v = v.shape
    workload = Workload(
        name=path.name,
        kind="decode" if len_q == 1 else "prefill",
        sequences=[[batch, len_q, len_k]],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=dim,
        head_dim_v=dim_v,
        dtype=q.dtype.name,
        cache_dtype=k.dtype.name,
        causal=bool(settings["causal"]),
        scale=settings["scale"],
        window_left=settings["window"],
        softcap=settings["softcap"],
    )
    arrays = {
        name: device.upload(np.array(check(file.tensors[name]), order="C", ndmin=4))
        for name, check in SCORE_TENSORS.items()
        if name in file.tensors
    }
    case = Case(workload, device, Tensors(*map(device.upload, (q, k, v))), np.arange(batch * len_k), arrays)
    case.explain()  # raises what a call would

    unused = [name for name in sorted(file.names) if name not in file.tensors]
    unused += [f"{name} (metadata)" for name in sorted(file.metadata) if name not in left_open or name in file.tensors]
    return case, unused


def _prepared(name: str, tensor: npt.NDArray[Any], arguments: argparse.Namespace) -> npt.NDArray[Any]:
    _require_floats(name, tensor)
    if tensor.ndim not in (3, 4) or tensor.size == 0:
        raise UsageError(f"{name}: got shape {list(tensor.shape)}; expected [batch, len, heads, dim], none of them 0")
    dtype = arguments.dtype or tensor.dtype.name
    if dtype not in BOUNDS:
        raise UsageError(f"{name}: got {dtype}; convert it with --dtype")
    batched = tensor if tensor.ndim == 4 else tensor[None]
    with np.errstate(over="ignore"):
        tensor = np.ascontiguousarray(batched.swapaxes(1, 2) if arguments.heads_first else batched, numpy_dtype(dtype))
    if not np.isfinite(tensor).all():
        raise UsageError(f"{name}: it holds values that are not finite in {dtype}")
    return tensor


def _require_floats(name: str, tensor: npt.NDArray[Any]) -> None:
    if tensor.dtype.kind != "f" and tensor.dtype.name not in BOUNDS:
        raise UsageError(f"{name}: got {tensor.dtype}; expected floats (for BF16 and FP8, use .safetensors)")


def _stored_setting(file: TensorFile, name: str) -> Any:
    cure = "pass --causal or --no-causal" if name == "causal" else f"pass --{name}"
    text = file.metadata.get(name)
    if (tensor := file.tensors.get(name)) is not None:
        if tensor.size != 1:
            raise UsageError(f"{name}: got shape {list(tensor.shape)}; store one value, or {cure}")
        text = str(tensor.item())
    try:
        return None if text is None else SETTINGS[name](text.lower())
    except (KeyError, ValueError):
        raise UsageError(f"it gives {name} as {text!r}; {cure}") from None


def _checked_mask(mask: npt.NDArray[Any]) -> npt.NDArray[Any]:
    if mask.dtype != np.bool_:  # Numbers could say which keys are visible, or be added to the scores.
        raise UsageError(f"mask: got {mask.dtype}; store it as bool, where true is visible, or name it bias to add it")
    return mask


def _checked_bias(bias: npt.NDArray[Any]) -> npt.NDArray[Any]:
    _require_floats("bias", bias)
    with np.errstate(over="ignore", invalid="ignore"):
        bias = bias if bias.itemsize == 2 else bias.astype(np.float32)
        if not (bias < np.inf).all():
            raise UsageError("bias: it holds NaN or +inf")
    return bias


SCORE_TENSORS = {"mask": _checked_mask, "bias": _checked_bias}
