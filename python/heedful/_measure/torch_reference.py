"""The reference for large rows. It is computed on the device, since reading long caches back outlasts the timings."""

import numpy as np
import torch

from heedful._frameworks.base import Array
from heedful._measure.case import by_token
from heedful._measure.device import Reals
from heedful._measure.reference import BlockData
from heedful._measure.workload import Integers


class TorchBlockData(BlockData):
    """It knows the causal and window rules, patterns and key lists, and no other feature."""

    def exact(self) -> tuple[Reals, Reals, Reals]:
        workload, device, tensors = self._case.workload, self._case.device, self._case.tensors
        q = self._in_fp64(by_token(tensors.q)[:, self._heads], self._first_query + self._block.rows).flatten(0, 1)
        k, v = (self._in_fp64(by_token(x)[:, self._block.kv_head], self._slots) for x in tensors[1:])
        first, end = (device.upload(edge)[:, None] for edge in workload.visible_keys(self._positions, self._len_k))
        keys = torch.arange(self._len_k, device=q.device)
        scores = (q @ k.T * workload.score_scale).masked_fill((keys < first) | (keys >= end), -np.inf)
        if workload.is_sparse:
            scores.masked_fill_(~device.upload(self._chosen_keys()), -np.inf)
        lse = scores.logsumexp(-1)
        weights = (scores - lse[:, None]).exp()
        out = weights @ v
        squared_sizes = torch.maximum((out * out).sum(-1), (weights * weights) @ (v * v).sum(-1))
        return out.cpu().numpy(), lse.cpu().numpy(), np.sqrt(squared_sizes.cpu().numpy())

    def _in_fp64(self, array: Array, indices: Integers) -> Array:
        return self._case.device.take(array, indices).float().double()
