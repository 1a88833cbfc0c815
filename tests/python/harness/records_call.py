"""An MlaCase whose caches hold records. `k` and `v` are two views of the records' bytes."""

import dataclasses

from . import accuracy, oracle
from .case import BF16
from .mla_call import MlaCall
from .records import FORMATS, blank_records


class RecordsCall(MlaCall):
    """The case's values are quantised on the way in, and `values` becomes what the records then stand for."""

    def __init__(self, backend, case, values):
        self.format = FORMATS[case.cache_format]
        super().__init__(backend, case, values)
        real = dict(zip("vk", self._decode(self._encode(values.k, values.v)), strict=True))
        if case.extra_cache is not None:
            real["extra_v"], real["extra_k"] = self._decode(self._encode(values.extra_k, values.extra_v))
        self.values = dataclasses.replace(values, **real)

    def _encode(self, rope, latent):
        return self.format.encode(latent, rope, self.format.other_scales(latent))

    def _decode(self, fields):
        return self.format.decode(fields, self.case.dtype)

    def _allocate_cache(self, name, outer_shape):
        case = self.case
        padded = case.strides == "padded"
        cache = blank_records(self.memory, name, outer_shape, case.cache_format, case.records_dtype, padded=padded)
        return [view.unsqueeze(-2) for view in self.format.views(cache)], (cache, None)

    def _store_keys(self, caches, places, used, *contents):
        super()._store_keys(caches, places, used, *self.format.join(self._encode(*contents)))

    def _add_other_options(self):
        super()._add_other_options()
        self.options["cache_format"] = self.case.cache_format

    def _with_appended(self, stored, poisoned):
        """Only a rotation's rounding may go either way. All else is checked byte for byte."""
        rope, latent = oracle.appended_tokens(self.case, self.values)
        found = self.format.split(*stored)
        expected = self.format.encode(latent, rope, self.format.appended_scales(latent))._asdict()
        if self.case.rotated_keys == "new":
            del expected["wide"]
            rotated = found.wide.contiguous().view(BF16)
            self._judge_appended("rope", accuracy.misrounded(rotated, rope), rotated, rope, poisoned)
        for name, exact in expected.items():
            rows = getattr(found, name)
            self._judge_appended(f"{name} bytes", rows != exact, rows, exact, poisoned)
        v, k = self.values.v.clone(), self.values.k.clone()
        v[self.appended_keys], k[self.appended_keys] = self._decode(found)
        return dataclasses.replace(self.values, k=k, v=v)
