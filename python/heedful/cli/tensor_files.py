"""Reading chosen entries of a .safetensors or .npz file, and nothing else of it."""

import json
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import safetensors

from heedful._frameworks.base import numpy_dtype
from heedful.cli.common import UsageError

SAFETENSORS_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
SIZE_FIELD_BYTES = 8  # A .safetensors file begins with the size of its header.


class TensorFile(NamedTuple):
    names: list[str]
    """Of all its tensors, read or not."""
    tensors: dict[str, npt.NDArray[Any]]
    metadata: dict[str, str]


def read_tensor_file(path: Path, wanted: Collection[str]) -> TensorFile:
    """Reads those of the wanted tensors that the file has."""
    readers = {".safetensors": _read_safetensors, ".npz": _read_npz}
    if not path.is_file():
        raise UsageError("it is a folder; name the files in it" if path.is_dir() else "no such file")
    if path.suffix.lower() not in readers:
        raise UsageError("expected a .safetensors or .npz file")
    try:
        return readers[path.suffix.lower()](path, wanted)
    except UsageError:
        raise
    except Exception as error:  # The parsers and decompressors have no common type of error for a damaged file.
        raise UsageError(f"not a readable {path.suffix} file: {error}") from None


def _read_safetensors(path: Path, wanted: Collection[str]) -> TensorFile:
    # The library checks the header against the file, but its NumPy reader has no FP8.
    with safetensors.safe_open(path, "numpy") as checked:
        names, metadata = list(checked.keys()), checked.metadata() or {}
    tensors = {}
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(SIZE_FIELD_BYTES), "little")
        header = json.loads(file.read(header_bytes))
        for name in (name for name in wanted if name in names):
            dtype, shape, (start, end) = (header[name][field] for field in ("dtype", "shape", "data_offsets"))
            if dtype not in SAFETENSORS_TYPES:
                raise UsageError(f"{name}: got {dtype}; expected one of {', '.join(SAFETENSORS_TYPES)}")
            file.seek(SIZE_FIELD_BYTES + header_bytes + start)
            tensors[name] = np.frombuffer(file.read(end - start), numpy_dtype(SAFETENSORS_TYPES[dtype])).reshape(shape)
    return TensorFile(names, tensors, metadata)


def _read_npz(path: Path, wanted: Collection[str]) -> TensorFile:
    if not zipfile.is_zipfile(path):
        raise zipfile.BadZipFile("it is no zip archive")
    with np.load(path) as file:
        tensors = {name: np.asarray(file[name]) for name in wanted if name in file.files}
        native = {name: np.asarray(tensor, tensor.dtype.newbyteorder("=")) for name, tensor in tensors.items()}
        return TensorFile(file.files, native, {})
