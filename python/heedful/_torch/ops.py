"""The custom ops `torch.ops.heedful.*`, with their fake kernels.

An op's options are those of the function of its name, with tuples spread out. None leaves one at its default.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

import heedful
from heedful._frameworks.torch_gradients import bar_backward, check_targets, refuse_tangent

Arguments: TypeAlias = dict[str, Any]

_LIBRARY = torch.library.Library("heedful", "FRAGMENT")
_DEVICE_KEYS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)


def _tensors(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "Tensor")


_ROTARY = {
    **_tensors("rotary_cos", "rotary_sin", "rotary_positions_q", "rotary_positions_k"),
    "rotary_interleaved": "bool",
    "rotary_keys": "str",
}
_CACHE = _tensors("seqlens_k", "cu_seqlens_new", "cache_rows", "page_table")
_RESULT = {"out_dtype": "ScalarType", "return_lse": "bool"}
_STEP = {
    "scale": "float",
    "causal": "bool",
    **_tensors("cu_seqlens_q", "seqlens_q", "leftpad_k", "q_scale", "out_scale", "splits_per_sequence"),
    "max_seqlen_q": "SymInt",
    "max_seqlen_k": "SymInt",
    "splits": "SymInt",
    "batch_invariant": "bool",
    "sm_margin": "SymInt",
    **_CACHE,
    **_ROTARY,
    **_RESULT,
}
_ATTENTION = {
    **_STEP,
    "align": "str",
    "window_left": "SymInt",
    "window_right": "SymInt",
    "sink_tokens": "SymInt",
    "chunk": "SymInt",
    "softcap": "float",
    **_tensors("mask", "tree_mask", "alibi_slopes", "bias", "sink_logits", "cu_seqlens_k", "k_scale", "v_scale"),
    "accumulate": "str",
}
_MLA = {**_STEP, **_tensors("kv_scale")}


def _regroup(arguments: Arguments) -> Arguments:
    """An op's arguments as those of its function."""
    rotary = {name.removeprefix("rotary_"): arguments.pop(name) for name in _ROTARY if name in arguments}
    if rotary:
        arguments["rotary"] = heedful.Rotary(rotary.pop("cos", None), rotary.pop("sin", None), **rotary)
    if "window_left" in arguments or "window_right" in arguments:
        arguments["window"] = (arguments.pop("window_left", None), arguments.pop("window_right", None))
    if "append_0" in arguments:
        arguments["append"] = (arguments.pop("append_0"), arguments.pop("append_1"))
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
    options: dict[str, str],
    returns: str,
    kernel: Callable[[Arguments], Any],
    fake: Callable[[Arguments], Any],
) -> None:
    options = {**options, "backend": "str"}
    names = [*(operand.split()[-1] for operand in operands.split(",")), *options]
    written = [operand.split()[-1] for operand in operands.split(",") if "!" in operand]

    def by_name(values: tuple[Any, ...]) -> Arguments:
        # The dispatcher passes everything by position, and drops trailing defaults.
        return {name: value for name, value in zip(names, values, strict=False) if value is not None}

    def run(*values: Any) -> Any:
        return kernel(_regroup(by_name(values)))

    def run_with_autograd(keys: Any, *values: Any) -> Any:
        """`register_autograd` takes no op that writes to its operands."""
        keys = keys & torch._C._after_autograd_keyset
        if keys.highestPriorityTypeId() in _DEVICE_KEYS:
            return run(*values)  # the function tells autograd itself, and a second dispatch would cost time
        arguments = by_name(values)
        named = _tensors_in(arguments)
        for argument, tensor in named:
            refuse_tangent(tensor, argument)
        sources, targets = [tensor for _, tensor in named], {each: arguments[each] for each in written}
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


def _define_step(function: str, queries: list[str], caches: list[str], values: str, options: dict[str, str]) -> None:
    """Two ops, since a schema cannot say that a tensor is written only in some calls."""
    read = ", ".join(f"Tensor {name}" for name in queries)
    first, second = caches
    forms = {
        function: f"{read}, Tensor {first}, Tensor {second}",
        f"{function}_append": f"{read}, Tensor(a!) {first}, Tensor(b!) {second}, Tensor append_0, Tensor append_1",
    }
    for name, operands in forms.items():
        _define(
            name,
            operands,
            options,
            "(Tensor, Tensor)",
            lambda arguments: _state(getattr(heedful, function)(**arguments)),
            lambda arguments: _fake_state(arguments, arguments[queries[0]], arguments[values]),
        )


_define_step("attention", ["q"], ["k", "v"], "v", _ATTENTION)
_define_step("mla_decode", ["q_latent", "q_rope"], ["kv_latent", "k_rope"], "kv_latent", _MLA)
_define(
    "merge_states",
    "Tensor[] outs, Tensor[] lses",
    _RESULT,
    "(Tensor, Tensor)",
    lambda arguments: _state(heedful.merge_states(**arguments)),
    lambda arguments: _fake_state(arguments, arguments["outs"][0], arguments["outs"][0]),
)
_define(
    "apply_rotary",
    "Tensor x",
    {**_ROTARY, **_tensors("positions")},
    "Tensor",
    lambda arguments: heedful.apply_rotary(**arguments).contiguous(),
    lambda arguments: arguments["x"].new_empty(arguments["x"].shape),
)
_define(
    "append_kv",
    "Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v",
    {**_CACHE, **_ROTARY, **_tensors("cu_seqlens_k", "slots", "k_scale", "v_scale")},
    "()",
    lambda arguments: heedful.append_kv(**arguments),
    lambda arguments: None,
)
