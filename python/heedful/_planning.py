"""What `attention` and `mla_decode` share, for the functions that explain and plan a call from its own arguments."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from heedful._frameworks.base import Array

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def with_parameters_of(
    model: Callable[_Parameters, Any],
) -> Callable[[Callable[..., _Result]], Callable[_Parameters, _Result]]:
    """Shows the model's full signature to help(), editors and type checkers."""

    def decorate(function: Callable[..., _Result]) -> Callable[_Parameters, _Result]:
        returns = inspect.signature(function).return_annotation
        vars(function)["__signature__"] = inspect.signature(model).replace(return_annotation=returns)
        return cast("Callable[_Parameters, _Result]", function)

    return decorate


class ArgumentOrder:
    """Puts an operation's arguments in the order of its signature, which is how the extension takes them."""

    def __init__(self, operation: Callable[..., Any]) -> None:
        self._name = operation.__name__
        parameters = inspect.signature(operation).parameters
        self.tensor_names = [name for name, each in parameters.items() if each.kind is not each.KEYWORD_ONLY]
        # A required option that is left out goes as None, which the library refuses by name.
        self._defaults = {
            name: None if parameter.default is parameter.empty else parameter.default
            for name, parameter in parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        }

    def arrange(self, tensors: tuple[Array, ...], options: dict[str, Any]) -> tuple[Any, ...]:
        for name in options.keys() - self._defaults.keys():
            raise TypeError(f"{name}: {self._name} has no such argument")
        return (*tensors, *(self._defaults | options).values())


class Explanation(NamedTuple):
    backend: str
    kernel: str
    workspace_bytes: int
    """Also enough for any call with these options and fewer or shorter sequences."""
    plan_bytes: int

    def __str__(self) -> str:
        return f"{self.backend}: {self.kernel}"


class Plan:
    """One step's work list, which every layer's call shares. `heedful.plan` or `heedful.plan_mla` makes it."""

    def __init__(
        self, fill: Callable[..., None], order: ArgumentOrder, tensors: tuple[Array, ...], options: dict[str, Any]
    ) -> None:
        self._fill, self._order, self._tensors = fill, order, tensors
        self._options: dict[str, Any] = {}
        # The extension sets both.
        self._memory: Array | None = None
        self._state: bytes | None = None
        self.update(**options)

    @property
    def shared_keys(self) -> int:
        """How many keys a call need not read, because their sequences share them. On a GPU this waits for the plan."""
        return int.from_bytes(bytes(cast("Array", self._memory)[:8].tolist()), sys.byteorder)

    def update(self, **changes: Any) -> None:
        """Refills the plan in place from what its index arrays hold now. This can be captured in a CUDA graph.

        `changes` replace the plan's arguments of those names from now on. Its memory neither moves nor grows.
        """
        if changes.get("plan") is not None:
            raise ValueError("plan: a plan is made from no other; to refill a plan, call its update()")
        tensors = tuple(map(changes.pop, self._order.tensor_names, self._tensors))
        options = self._options | changes
        self._fill(*self._order.arrange(tensors, options | {"plan": self}))
        self._tensors, self._options = tensors, options
