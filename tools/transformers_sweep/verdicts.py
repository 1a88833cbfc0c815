"""What becomes of one model class under "heedful"."""

import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import heedful
import heedful.integrations.transformers

from . import cases, models

# A wrong mask or a dropped option errs by far more, and FP32's rounding through a whole model by far less.
TOLERANCE = 2e-4
FAULTS = ("WRONG", "CRASHED")
Expected = dict[str, tuple[cases.Case, list[torch.Tensor]]]
_ADAPTER = Path(heedful.integrations.transformers.__file__).parent


def judge(kind: Any) -> tuple[str, str]:
    """A verdict, and its details."""
    try:
        config, expected = _on_eager(kind)
    except Exception as error:
        return "not built", describe(error)
    errors, name = {}, "construction"
    with mock.patch.object(heedful, "attention", wraps=heedful.attention) as spy:
        try:
            model = models.build(kind, config, "heedful")
            for name, (case, results) in expected.items():
                errors[name] = _error(_run(case, model), results)
        except Exception as error:
            if all(each <= TOLERANCE for each in errors.values()):
                return "refused" if _is_refusal(error) else "CRASHED", f"{name}: {describe(error)}"
    if wrong := [f"{name}: {error:.2g}" for name, error in errors.items() if not error <= TOLERANCE]:
        if not spy.called and _equals_sdpa(kind, config, expected):
            return "not called", 'it equals "sdpa", from which "eager" differs'
        return "WRONG", "; ".join(wrong)
    return "matches" if spy.called else "not called", f"{max(errors.values()):.0e} in {'; '.join(errors)}"


def _equals_sdpa(kind: Any, config: Any, expected: Expected) -> bool:
    """A tower with its own attention may read only boolean masks, and then it is "eager" that errs."""
    if not kind._supports_sdpa:
        return False
    ours, theirs = (models.build(kind, config, attention) for attention in ("heedful", "sdpa"))
    return all(_error(_run(case, ours), _run(case, theirs)) <= TOLERANCE for case, _ in expected.values())


def describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:160]
    return f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"


def _on_eager(kind: Any) -> tuple[Any, Expected]:
    """The first tiny configuration that runs, and the results of each case that it can run."""
    failures: list[Exception] = []
    for recipe in models.RECIPES:
        try:
            config = models.tiny_config(kind, recipe)
            model = models.build(kind, config, "eager")
            guesses = list(cases.guesses(model))
        except Exception as error:
            failures.append(error)
            continue
        for inputs in guesses:
            if expected := _runnable(model, {"no mask": cases.plain(inputs)}, failures):
                return config, expected | _runnable(model, dict(cases.variations(model, inputs)), failures)
        # No other size would supply an argument.
        if not guesses or "required positional" in str(failures[-1]):
            break
    raise failures[0] if failures else ValueError("its inputs are of no known kind")


def _runnable(model: Any, named: dict[str, cases.Case], failures: list[Exception]) -> Expected:
    expected = {}
    for name, case in named.items():
        try:
            results = _run(case, model)
            if all(each.isnan().all() for each in results):
                raise ValueError("its results are missing or NaN")
            expected[name] = case, results
        except Exception as error:
            failures.append(error)
    return expected


def _run(case: cases.Case, model: Any) -> list[torch.Tensor]:
    torch.manual_seed(0)  # some models draw noise even in evaluation
    return case(model)


def _error(results: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest relative L2 error, where "eager" gives a number. Huge values are marks, and would swamp the norm."""
    errors = []
    for ours, theirs in zip(results, expected, strict=True):
        difference = torch.where((ours == theirs) | theirs.isnan(), 0, ours - theirs)
        errors.append(difference.norm() / theirs[theirs.abs() < 1e8].norm().clamp(min=1e-20))
    return float(torch.stack(errors).max())


def _is_refusal(error: Exception) -> bool:
    """Either the adapter's own message, or that of a model which looks its layers up by the attention's name."""
    if isinstance(error, KeyError):
        return error.args == ("heedful",)
    origin = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    return isinstance(error, ValueError) and origin.parent == _ADAPTER
