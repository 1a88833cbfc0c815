"""Adapters between array libraries and the extension. A library is imported only once the caller has imported it."""

import importlib
import sys

from heedful._frameworks.base import Adapter

# Each library's module, and the base class of its arrays there.
_ARRAY_CLASSES = {"torch": "Tensor", "numpy": "ndarray", "cupy": "ndarray", "jax": "Array"}


def adapter_for(value: object) -> Adapter | None:
    """The adapter of the library that `value` belongs to, or None if it is no array."""
    for library, class_name in _ARRAY_CLASSES.items():
        array_class = getattr(sys.modules.get(library), class_name, None)
        if array_class is not None and isinstance(value, array_class):
            adapter: Adapter = importlib.import_module(f"{__name__}.{library}_adapter").ADAPTER
            return adapter
    return None
