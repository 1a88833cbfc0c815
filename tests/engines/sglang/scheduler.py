"""SGLang's scheduler process, with heedful's calls recorded."""

import dataclasses
from pathlib import Path

import imitate
from sglang.srt.managers.scheduler import run_scheduler_process

import heedful


@dataclasses.dataclass
class Scheduler:
    record: Path
    like_gpu: bool

    def __call__(self, *arguments, **options):
        for name in ("attention", "mla_decode", "plan", "plan_mla"):
            self._watch(name)
        imitate.missing_kernels()
        if self.like_gpu:
            imitate.gpu(self._note)
        run_scheduler_process(*arguments, **options)

    def _note(self, event):
        with self.record.open("a") as file:
            print(event, file=file)

    def _watch(self, name):
        function = getattr(heedful, name)

        def watched(*tensors, **options):
            for event in (name, *_describe(tensors, options)):
                self._note(event)
            return function(*tensors, **options)

        setattr(heedful, name, watched)


def _describe(tensors, options):
    yield "invariant" if options["batch_invariant"] else "not invariant"
    yield str(tensors[-1].dtype)
    if options.get("k_scale") is not None:
        yield "scaled"
    tree = options.get("tree_mask")
    if tree is not None and not tree[0, -1].all():
        yield "branches"
    if "cu_seqlens_q" in options:
        is_expanded = "cu_seqlens_k" in options
        queries = options["cu_seqlens_q"].diff()
        keys = options["cu_seqlens_k"].diff() if is_expanded else options["seqlens_k"]
        if ((queries > 1) & (keys > queries)).any():
            yield "expanded extension" if is_expanded else "extension"
        if (queries == 1).any() and (queries > 1).any():
            yield "mixed"
