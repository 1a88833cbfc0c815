"""One plan a step, for engines that call attention layer by layer."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import heedful
from heedful._frameworks.base import Array


class StepPlans:
    """Runs the layers of a step that have the same lengths, with one plan for each kind of layer.

    The first layer of a kind makes the plan, and does so again whenever it returns. So a CUDA graph captures the
    planner with that layer, even after a warm-up, and each replay plans from the lengths that the engine left in its
    buffers.
    """

    def __init__(self) -> None:
        self._plans: dict[Hashable, tuple[object, heedful.Plan]] = {}

    def attention(self, layer: object, q: Array, k: Array, v: Array, **options: Any) -> Any:
        return self._run(heedful.plan, heedful.attention, layer, (q, k, v), options)

    def mla_decode(self, layer: object, *tensors: Array, **options: Any) -> Any:
        return self._run(heedful.plan_mla, heedful.mla_decode, layer, tensors, options)

    def _run(
        self,
        make_plan: Callable[..., heedful.Plan],
        operation: Callable[..., Any],
        layer: object,
        tensors: tuple[Array, ...],
        options: dict[str, Any],
    ) -> Any:
        q, k, v = tensors[0], tensors[-2], tensors[-1]
        rules = options.get("causal"), options.get("window"), options.get("chunk")
        kind = q.shape, q.dtype, k.shape, k.dtype, v.shape, rules
        planner, plan = self._plans.get(kind, (layer, None))
        if plan is None or planner is layer:
            plan = make_plan(*tensors, **options)
            self._plans[kind] = layer, plan
        return operation(*tensors, plan=plan, **options)
