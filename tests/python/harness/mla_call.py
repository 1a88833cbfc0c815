"""An MlaCase as the arguments of mla_decode. `q`, `k` and `v` keep a head axis, which the caches lose on the way in."""

import torch

import heedful

from . import oracle, sparse_layout
from .call import Call
from .memory import scatter


class MlaCall(Call):
    attend, explain, make_plan = map(staticmethod, (heedful.mla_decode, heedful.explain_mla, heedful.plan_mla))

    @property
    def tensors(self):
        return self.q_latent, self.q if self.case.dim else None, *self._cache

    def _as_arguments(self, latent, rope):
        return latent.squeeze(-2), rope.squeeze(-2) if self.case.dim else None

    def _latent_and_rope(self, name, rope_shape, dtype):
        """Fused, they are the two ends of each head's row in one buffer."""
        case, outer = self.case, rope_shape[:-1]
        if case.strides == "fused":
            return self.memory.blank(name, (*outer, case.dim_v + case.dim), dtype).split([case.dim_v, case.dim], -1)
        latent = self.memory.blank(f"{name}_latent", (*outer, case.dim_v), dtype, case.strides)
        return latent, self.memory.blank(f"{name}_rope", rope_shape, dtype, case.strides)

    def _allocate_inputs(self, q_shape, k_shape, _v_shape):
        self.q_latent, self.q = self._latent_and_rope("q", q_shape, self.case.dtype)
        (self.k, self.v), self._cache = self._allocate_cache("cache", k_shape[:2])

    def _allocate_cache(self, name, outer_shape):
        """The views that `_store_keys` fills, and the call's two arguments."""
        latent, rope = self._latent_and_rope(name, outer_shape + self.case.k_shape, self.case.cache_type)
        return (rope, latent), self._as_arguments(latent, rope)

    def _allocate_appended(self, k_shape, _v_shape):
        latent, rope = self._latent_and_rope("append", k_shape, self.case.dtype)
        self.options["append"] = self._as_arguments(latent, rope)
        return rope, latent

    def _store_tokens(self):
        super()._store_tokens()
        scatter(self.q_latent, self.q_places, self.values.q_latent)

    def _add_other_options(self):
        super()._add_other_options()
        self.options.pop("v_scale", None)
        self.options |= {
            "scale": self.case.score_scale,
            "causal": self.case.causal,
            "kv_scale": self.options.pop("k_scale", None),
        }
        if self.case.extra_cache is not None:
            self._add_extra_cache()

    def _add_extra_cache(self):
        extra, values = self.case.extra_cache, self.values
        slots = torch.arange(len(values.extra_v), device=self.device)
        views, arguments = self._allocate_cache("extra_cache", (extra.pages, extra.page_size))
        listed = oracle.times_listed(values.extra_lists, 1, slice(None), len(slots)).any(1).T
        places = (slots // extra.page_size, slots % extra.page_size)
        self._store_keys(views, places, listed, values.extra_k, values.extra_v)
        lists = sparse_layout.lists(self, "extra_cache", extra.lists, values.extra_lists)
        self.options["extra_cache"] = heedful.ExtraCache(*arguments, *lists)
