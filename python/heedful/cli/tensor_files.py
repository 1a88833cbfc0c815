"""Reading q, k and v from a .safetensors or .npz file."""

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import safetensors

from heedful._frameworks.base import numpy_dtype
from heedful.cli.common import UsageError

NAMES = ("q", "k", "v")
SAFETENSORS_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


class TensorFile(NamedTuple):
    tensors: dict[str, npt.NDArray[Any]]
    metadata: dict[str, str]


def read_tensor_file(path: Path) -> TensorFile:
    readers = {".safetensors": _read_safetensors, ".npz": _read_npz}
    if not path.is_file():
        raise UsageError("it is a folder; name the files in it" if path.is_dir() else "no such file")
    if path.suffix.lower() not in readers:
        raise UsageError("expected a .safetensors or .npz file")
    try:
        return readers[path.suffix.lower()](path)
    except (safetensors.SafetensorError, zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise UsageError(f"not a readable {path.suffix} file: {error}") from None


def _require_names(found: Collection[str]) -> None:
    if not set(NAMES) <= set(found):
        raise UsageError(f"expected tensors named q, k and v, but it holds {', '.join(sorted(found)) or 'none'}")


def _read_safetensors(path: Path) -> TensorFile:
    with safetensors.safe_open(path, "numpy") as file:
        _require_names(file.keys())
        metadata = file.metadata() or {}
    # As bytes, since the library's NumPy reader has no FP8.
    entries = dict(safetensors.deserialize(path.read_bytes()))
    tensors = {}
    for name in NAMES:
        dtype, shape, data = (entries[name][field] for field in ("dtype", "shape", "data"))
        if dtype not in SAFETENSORS_TYPES:
            raise UsageError(f"{name}: got {dtype}; expected one of {', '.join(SAFETENSORS_TYPES)}")
        tensors[name] = np.frombuffer(data, numpy_dtype(SAFETENSORS_TYPES[dtype])).reshape(shape)
    return TensorFile(tensors, metadata)


def _read_npz(path: Path) -> TensorFile:
    if not zipfile.is_zipfile(path):
        raise zipfile.BadZipFile("it is no zip archive")
    with np.load(path) as file:
        _require_names(file.files)
        tensors = {name: np.asarray(file[name]) for name in NAMES}
    for name, tensor in tensors.items():
        if tensor.dtype.kind != "f":
            raise UsageError(f"{name}: got {tensor.dtype}; expected floats (for BF16 and FP8, use .safetensors)")
    return TensorFile({name: np.asarray(x, x.dtype.newbyteorder("=")) for name, x in tensors.items()}, {})
