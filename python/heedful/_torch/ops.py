"""The custom ops `torch.ops.heedful.*`, with their fake kernels.

An op's options are those that the binding's table gives the function of its name, with tuples spread out. None leaves
an option at its default.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

import heedful
from heedful import _native
from heedful._frameworks.torch_gradients import bar_backward, check_targets, refuse_tangent

Arguments: TypeAlias = dict[str, Any]

_LIBRARY = torch.library.Library("heedful", "FRAGMENT")
_DEVICE_KEYS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)

# What each kind of option becomes in a schema: one argument of a type, several arguments, or none.
_TYPES = {"flag": "bool", "integer": "SymInt", "real": "float", "word": "str", "dtype": "ScalarType"}
_TYPES |= dict.fromkeys(("tensor", "indices", "factor"), "Tensor")
# The named tuples, each with the kinds of its fields that are not indices.
TUPLES: dict[str, tuple[Any, dict[str, str]]] = {
    "rotary": (heedful.Rotary, {"cos": "tensor", "sin": "tensor", "interleaved": "flag", "keys": "word"}),
    "block_mask": (
        heedful.BlockMask,
        dict.fromkeys(("len_q", "len_k", "block_size"), "integer") | {"patterns": "tensor"},
    ),
    "key_lists": (heedful.KeyLists, {"block_size": "integer", "slots": "flag"}),
    "extra_cache": (heedful.ExtraCache, {"kv_latent": "tensor", "k_rope": "tensor"}),
}
_SPREAD: dict[str, dict[str, str]] = {
    "window": {"window_left": "SymInt", "window_right": "SymInt"},
    "splits": {"splits": "SymInt", "splits_per_sequence": "Tensor"},
    **{
        name: {f"{name}_{field}": _TYPES[kinds.get(field, "indices")] for field in group._fields}
        for name, (group, kinds) in TUPLES.items()
    },
    **{kind: {} for kind in ("operand", "append", "output", "memory")},
}
_TUPLE_OF = {argument: name for name in TUPLES for argument in _SPREAD[name]}
# Exported graphs pass options by position, so released ones keep this order, and newer ones follow them.
_RELEASED = (
    "scale", "causal", "cu_seqlens_q", "seqlens_q", "leftpad_k", "q_scale", "out_scale", "splits_per_sequence",
    "max_seqlen_q", "max_seqlen_k", "splits", "batch_invariant", "sm_margin", "seqlens_k", "cu_seqlens_new",
    "cache_rows", "page_table", "rotary_cos", "rotary_sin", "rotary_positions_q", "rotary_positions_k",
    "rotary_interleaved", "rotary_keys", "out_dtype", "return_lse", "align", "window_left", "window_right",
    "sink_tokens", "chunk", "softcap", "mask", "tree_mask", "alibi_slopes", "bias", "sink_logits", "cu_seqlens_k",
    "slots", "k_scale", "v_scale", "accumulate", "kv_scale", "positions", "backend",
)  # fmt: skip
_NEWER_IN_MLA = ("window_left", "window_right", "sink_logits")


def _options(function: str) -> dict[str, str]:
    """The name and type of each option in the schemas of a function's ops."""
    types: dict[str, str] = {}
    for name, kind in _native.parameters(function).items():
        types |= {name: _TYPES[kind]} if kind in _TYPES else _SPREAD[kind]
    released = [name for name in _RELEASED if function != "mla_decode" or name not in _NEWER_IN_MLA]
    return {name: types[name] for name in (*released, *types) if name in types}


def _regroup(arguments: Arguments) -> Arguments:
    """An op's arguments as those of its function."""
    for name in {_TUPLE_OF[each] for each in arguments.keys() & _TUPLE_OF.keys()}:
        group = TUPLES[name][0]
        defaults = group._field_defaults
        arguments[name] = group(*(arguments.pop(f"{name}_{field}", defaults.get(field)) for field in group._fields))
    if "window_left" in arguments or "window_right" in arguments:
        arguments["window"] = (arguments.pop("window_left", None), arguments.pop("window_right", None))
    if "append_0" in arguments:
        arguments["append"] = (arguments.pop("append_0"), arguments.pop("append_1", None))
    if "splits_per_sequence" in arguments:
        if "splits" in arguments:
            raise ValueError("splits: got splits_per_sequence too; give one")
        arguments["splits"] = arguments.pop("splits_per_sequence")
    return arguments


def _tensors_in(arguments: Arguments) -> list[tuple[str, torch.Tensor]]:
    listed = {name: value if isinstance(value, (list, tuple)) else [value] for name, value in arguments.items()}
    return [(name, each) for name, values in listed.items() for each in values if isinstance(each, torch.Tensor)]


def _define(
    name: str,
    operands: str,
    returns: str,
    kernel: Callable[[Arguments], Any],
    fake: Callable[[Arguments], Any],
) -> None:
    options = _options(name.removesuffix("_append"))
    names = [*(operand.split()[-1] for operand in operands.split(",")), *options]
    written = [operand.split()[-1] for operand in operands.split(",") if "!" in operand]

    def by_name(values: tuple[Any, ...]) -> Arguments:
        # The dispatcher passes everything by position, and drops trailing defaults.
        return {name: value for name, value in zip(names, values, strict=False) if value is not None}

    def run(*values: Any) -> Any:
        return kernel(_regroup(by_name(values)))

    def run_with_autograd(keys: Any, *values: Any) -> Any:
        """Stands in for `register_autograd`, which takes no op that writes to its operands."""
        keys = keys & torch._C._after_autograd_keyset
        if keys.highestPriorityTypeId() in _DEVICE_KEYS:
            return run(*values)  # the function tells autograd itself, and a second dispatch would cost time
        arguments = by_name(values)
        named = _tensors_in(arguments)
        for argument, tensor in named:
            refuse_tangent(tensor, argument)
        sources, targets = (
            [tensor for _, tensor in named],
            {each: arguments[each] for each in written if each in arguments},
        )
        check_targets(targets, sources)
        with torch._C._AutoDispatchBelowAutograd():
            results = getattr(torch.ops.heedful, name).default.redispatch(keys, *values)
        outputs = results if isinstance(results, tuple) else () if results is None else (results,)
        bar_backward(targets | dict(zip(("out", "lse"), outputs, strict=False)), sources)
        return results

    declared = ", ".join(f"{kind}? {option}=None" for option, kind in options.items())
    torch.library.define(f"heedful::{name}", f"({operands}, {declared}) -> {returns}", tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(f"heedful::{name}", ("cpu", "cuda"), run)
    torch.library.register_fake(f"heedful::{name}", lambda *values: fake(by_name(values)))
    _LIBRARY.impl(name, run_with_autograd, "Autograd", with_keyset=True)


def _state(result: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """An op has a fixed number of results, so an LSE that nobody asked for is an empty tensor."""
    out, lse = result if isinstance(result, tuple) else (result, result.new_empty(0, dtype=torch.float32))
    return out.contiguous(), lse


def default_out_dtype(q: torch.Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype


def _fake_state(arguments: Arguments, q: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    dtype = arguments.get("out_dtype", default_out_dtype(q))
    lse_shape = q.shape[:-1] if arguments.get("return_lse") else (0,)
    return q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype), q.new_empty(lse_shape, dtype=torch.float32)


def _define_step(function: str, operands: str, appending: str, values: str) -> None:
    """Defines two ops, since a schema cannot say that a tensor is written only in some calls."""
    absent = dict.fromkeys(operand.split()[-1] for operand in operands.split(","))
    queries = next(iter(absent))
    for name, declared in {function: operands, f"{function}_append": appending}.items():
        _define(
            name,
            declared,
            "(Tensor, Tensor)",
            lambda arguments: _state(getattr(heedful, function)(**absent | arguments)),
            lambda arguments: _fake_state(arguments, arguments[queries], arguments[values]),
        )


_define_step(
    "attention",
    "Tensor q, Tensor k, Tensor v",
    "Tensor q, Tensor(a!) k, Tensor(b!) v, Tensor append_0, Tensor append_1",
    "v",
)
_define_step(
    "mla_decode",
    "Tensor q_latent, Tensor? q_rope, Tensor kv_latent, Tensor? k_rope",
    "Tensor q_latent, Tensor? q_rope, Tensor(a!) kv_latent, Tensor(b!)? k_rope, Tensor append_0, Tensor? append_1",
    "q_latent",
)
_define(
    "merge_states",
    "Tensor[] outs, Tensor[] lses",
    "(Tensor, Tensor)",
    lambda arguments: _state(heedful.merge_states(**arguments)),
    lambda arguments: _fake_state(arguments, arguments["outs"][0], arguments["outs"][0]),
)
_define(
    "apply_rotary",
    "Tensor x",
    "Tensor",
    lambda arguments: heedful.apply_rotary(**arguments).contiguous(),
    lambda arguments: arguments["x"].new_empty(arguments["x"].shape),
)
_define(
    "append_kv",
    "Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v",
    "()",
    lambda arguments: heedful.append_kv(**arguments),
    lambda arguments: None,
)
# The function requires these two, and names whichever is missing.
_RECORDS_DEFAULTS: dict[str, Any] = {"slots": None, "cache_format": None}
_define(
    "append_records",
    "Tensor(a!) records, Tensor latent, Tensor? rope",
    "()",
    lambda arguments: heedful.append_records(**_RECORDS_DEFAULTS | arguments),
    lambda arguments: None,
)
