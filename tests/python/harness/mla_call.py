"""An MlaCase as the arguments of mla_decode. `q`, `k` and `v` keep a head axis, which the caches lose on the way in."""

import heedful

from .call import Call
from .memory import scatter


class MlaCall(Call):
    attend, explain, make_plan = map(staticmethod, (heedful.mla_decode, heedful.explain_mla, heedful.plan_mla))

    @property
    def tensors(self):
        return self.q_latent, self.q, self.v.squeeze(-2), self.k.squeeze(-2)

    def _latent_and_rope(self, name, rope_shape, dtype):
        """Fused, they are the two ends of each head's row in one buffer."""
        case, outer = self.case, rope_shape[:-1]
        if case.strides == "fused":
            return self.memory.blank(name, (*outer, case.dim_v + case.dim), dtype).split([case.dim_v, case.dim], -1)
        latent = self.memory.blank(f"{name}_latent", (*outer, case.dim_v), dtype, case.strides)
        return latent, self.memory.blank(f"{name}_rope", rope_shape, dtype, case.strides)

    def _allocate_inputs(self, q_shape, k_shape, _v_shape):
        self.q_latent, self.q = self._latent_and_rope("q", q_shape, self.case.dtype)
        self.v, self.k = self._latent_and_rope("cache", k_shape, self.case.cache_type)

    def _allocate_appended(self, k_shape, _v_shape):
        latent, rope = self._latent_and_rope("append", k_shape, self.case.dtype)
        self.options["append"] = latent.squeeze(-2), rope.squeeze(-2)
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
