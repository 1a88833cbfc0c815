"""What `torch.nn.functional.scaled_dot_product_attention` names: for the process, and for one thread during a call."""

from collections.abc import Callable
from threading import Lock, get_ident
from typing import Any, TypeAlias

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.nn.attention.bias import CausalBias

Function: TypeAlias = Callable[..., torch.Tensor]

PYTORCH_SDPA: Function = torch._C._nn.scaled_dot_product_attention

# PyTorch lists these once, by their names, and torch.compile shows a mode only the functions on that list.
torch.overrides.get_overridable_functions()

_lock = Lock()
# Each list holds a function and the count of its calls. An object of a class would take longer to make.
_by_thread: dict[int, list[Any]] = {}
_for_other_threads = PYTORCH_SDPA


def current() -> Function:
    """The process's function, even while some thread has one of its own."""
    function: Function = functional.scaled_dot_product_attention
    return _for_other_threads if function is _dispatch else function


def assign(function: Function) -> None:
    global _for_other_threads
    with _lock:
        if functional.scaled_dot_product_attention is _dispatch:
            _for_other_threads = function
        else:
            functional.scaled_dot_product_attention = function


def call_with(
    function: Function, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, int]:
    """Calls `body` while the name leads to `function` in this thread. Unlike a mode, this slows no other operation.

    Returns its result, and how often it called the name. `keep_causal_bias_working` must have been called.
    """
    global _for_other_threads
    redirection: list[Any] = [function, 0]
    thread = get_ident()
    outer = _by_thread.get(thread)
    try:
        with _lock:
            _by_thread[thread], _for_other_threads = redirection, current()
            functional.scaled_dot_product_attention = _dispatch
        return body(*args, **kwargs), redirection[1]
    finally:
        with _lock:
            if outer is None:
                _by_thread.pop(thread, None)
            else:
                _by_thread[thread] = outer
            if not _by_thread:
                functional.scaled_dot_product_attention = current()


def _dispatch(*args: Any, **kwargs: Any) -> torch.Tensor:
    function = _for_other_threads
    # A compiled graph may run in any thread.
    if not is_dynamo_compiling() and (redirection := _by_thread.get(get_ident())):
        function = redirection[0]
        redirection[1] += 1
    return function(*args, **kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def keep_causal_bias_working() -> None:
    """`causal_lower_right` knows SDPA by its name, and any other function would read its uninitialised elements."""
    handle = CausalBias.__torch_function__.__func__
    if handle.__module__ == __name__:
        return

    def handle_either(kind: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is PYTORCH_SDPA:  # Its handler would look at the name, which another thread may be changing.
            return kind._dispatch(*args, **(kwargs or {}))
        return handle(kind, function, types, args, kwargs)

    CausalBias.__torch_function__ = classmethod(handle_either)
