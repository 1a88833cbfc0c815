"""Importing this registers `torch.ops.heedful`, and lets `torch.compile` trace heedful's functions as those ops."""

import inspect
from typing import Any

import torch

import heedful
from heedful import _native
from heedful._torch import traced


def _trace_as_op(name: str) -> None:
    """It is the extension's function that is replaced, so that `torch.compile(heedful.attention)` works too."""
    parameters = tuple(inspect.signature(getattr(heedful, name)).parameters)  # the order that the extension takes
    function = getattr(traced, name)

    def by_position(*values: Any) -> Any:
        return function(**dict(zip(parameters, values, strict=True)))

    torch.compiler.substitute_in_graph(getattr(_native, name), skip_signature_check=True)(by_position)


for _name in ("attention", "mla_decode", "merge_states", "apply_rotary", "append_kv", "append_records"):
    _trace_as_op(_name)
