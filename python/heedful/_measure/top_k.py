"""Key lists like those that an indexer chooses."""

import numpy as np

from heedful._measure.workload import Integers, Workload


def draw_lists(workload: Workload) -> Integers:
    """`[query tokens, top_k]`: distinct blocks that the rules leave to each query, in no order, and then -1."""
    random, width = np.random.default_rng(0), workload.top_k
    replaced = round(width * (1 - workload.overlap) / (1 + workload.overlap))
    lists = np.full((workload.lengths_q.sum(), width), -1)
    rows = iter(lists)
    for len_q, len_k in zip(workload.lengths_q, workload.lengths_k, strict=True):
        _, ends = workload.visible_keys(np.arange(len_k - len_q, len_k), len_k)
        reaches = -(-ends // workload.top_k_block)
        order = np.concatenate([random.permutation(reaches[0]), np.arange(reaches[0], reaches[-1])])
        for reach in reaches:  # Each query takes the start of `order`, after swapping some of it with the rest.
            taken = min(width, reach)
            if workload.overlap:
                count = min(replaced, reach - taken)
                leaving, entering = (random.choice(span, count, replace=False) for span in (taken, reach - taken))
                order[leaving], order[taken + entering] = order[taken + entering], order[leaving]
            next(rows)[:taken] = random.choice(order[: taken if workload.overlap else reach], taken, replace=False)
    return lists
