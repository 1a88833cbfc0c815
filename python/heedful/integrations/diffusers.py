"""`enable(pipeline)` has a diffusers pipeline or model compute its attention with heedful.

Each layer keeps its processor, with any weights of an adapter; only its call of PyTorch's SDPA is rerouted.
"""

import functools
import inspect
from typing import Any, Literal

import torch
from torch._C._dynamo.eval_frame import set_eval_frame

from heedful._torch import sdpa, sdpa_name, warn_once

_WAYS_TO_SDPA = {"scaled_dot_product_attention", "dispatch_attention_fn"}
_ATTEND = {
    (sums, training): functools.partial(sdpa.attend, sums, training)
    for sums in ("fp32", "fp16")
    for training in (False, True)
}


def enable(target: Any, *, accumulate: Literal["fp32", "fp16"] = "fp32") -> None:
    """Switches the layers of a pipeline or a model that have an attention processor, or call SDPA themselves.

    `accumulate` is as in `heedful.attention`. "fp16" is for the layers with head dims up to 128, so not for a VAE's.
    """
    sdpa.check_accumulate(accumulate)
    for layer in _attention_layers(target):
        if not isinstance(layer, _Routed):
            layer.__class__ = _routed_class(layer.__class__)
        layer._heedful_accumulate = accumulate


def disable(target: Any) -> None:
    """Undoes `enable`."""
    for layer in _attention_layers(target):
        # The class stays, since FSDP or a parametrization may have derived its own from it.
        if isinstance(layer, _Routed):
            layer._heedful_accumulate = None


def _attention_layers(target: Any) -> list[torch.nn.Module]:
    parts = [target] if isinstance(target, torch.nn.Module) else getattr(target, "components", {}).values()
    models = [part for part in parts if isinstance(part, torch.nn.Module)]
    # A processor with weights is a module too, but its layer routes it.
    modules = [each for model in models for name, each in model.named_modules() if "processor" not in name.split(".")]
    layers = [each for each in modules if hasattr(each, "set_processor") or _calls_sdpa(each.__class__)]
    if not layers:
        raise TypeError(
            f"target: got a {type(target).__name__} with no attention layer; expected a diffusers pipeline or model"
        )
    return layers


@functools.cache
def _calls_sdpa(kind: type) -> bool:
    """Text encoders are left to transformers' own switch."""
    bases = [base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "transformers."))]
    methods = [inspect.unwrap(value) for base in bases for value in vars(base).values() if inspect.isfunction(value)]
    return any(_WAYS_TO_SDPA.intersection(each.__code__.co_names) for each in methods if inspect.isfunction(each))


class _Routed(torch.nn.Module):  # type: ignore[misc]
    """Mixed into a layer's class.

    A wrapper of `forward` is lost when a cache or an offloading hook puts back the one that it found, and a pair of
    forward hooks would leave the route open after a KeyboardInterrupt.

    A mode finds SDPA however it is called, but slows each of the layer's operations. So once a mode has seen the
    processor call SDPA only by its name in `torch.nn.functional`, that name is redirected instead.
    """

    _heedful_accumulate: str | None
    _heedful_calls_by_name: type | None = None  # the class of that processor

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._heedful_accumulate is None:
            return super().__call__(*args, **kwargs)
        attend = _ATTEND[self._heedful_accumulate, self.training]
        processor = getattr(self, "processor", None)
        may_redirect = self._compiled_call_impl is None and _may_redirect()
        if may_redirect and self._heedful_calls_by_name is type(processor):
            result, calls_by_name = sdpa_name.call_with(attend, super().__call__, args, kwargs)
            if calls_by_name == 0:  # Only a mode can tell why.
                self._heedful_calls_by_name = None
            return result

        route = _LayerRoute(attend)
        with route:
            if may_redirect:
                result, calls_by_name = sdpa_name.call_with(sdpa_name.PYTORCH_SDPA, super().__call__, args, kwargs)
            else:
                result = super().__call__(*args, **kwargs)
        if may_redirect and calls_by_name == route.calls > 0:
            self._heedful_calls_by_name = type(processor)
        if route.read_weights and route.calls == 0:
            warn_once(
                f"heedful is not used by {type(self if processor is None else processor).__name__}, which did not call"
                ' scaled_dot_product_attention; use the default processor and the attention back end "native"'
            )
        return result

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle cannot find the mixed class by its name."""
        return _new_routed, (type(self).__bases__[-1],), self.__getstate__()


@functools.cache
def _routed_class(kind: type) -> type:
    sdpa_name.keep_causal_bias_working()  # Unpickling comes here too, but not through `enable`.
    # diffusers and accelerate know a class by its name and module.
    return type(kind.__name__, (_Routed, kind), {"__module__": kind.__module__})


def _new_routed(kind: type) -> Any:
    return object.__new__(_routed_class(kind))


def _may_redirect() -> bool:
    """Code that is compiled after a graph break needs the mode, and a user's function under the name must still run."""
    if torch.compiler.is_compiling():
        return False
    compiler = set_eval_frame(None)  # Older PyTorch has no other way to read it.
    set_eval_frame(compiler)
    return compiler is None and sdpa_name.current() in (sdpa_name.PYTORCH_SDPA, sdpa.scaled_dot_product_attention)


class _LayerRoute(sdpa.Route):
    """Tells a layer that bypasses SDPA from one whose result came from a cache, and so read no weights."""

    calls = 0
    read_weights = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is sdpa_name.PYTORCH_SDPA:
            self.calls += 1
        # Compiled code must not read the flag, since older PyTorch sets it here as it checks its guard on it.
        known = not torch.compiler.is_dynamo_compiling() and self.read_weights
        if not known and any(isinstance(each, torch.nn.Parameter) for each in args):
            self.read_weights = True
        return super().__torch_function__(function, types, args, kwargs)
