"""Changes to SGLang that let a CPU take the paths that a GPU takes to the back end."""

import contextlib
import copy
import types

from sglang.kernels.ops.kvcache import cache_move
from sglang.kernels.ops.speculative import cache_locs, eagle, reconstruct_tree, spec_tree
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.mem_cache import allocation, kv_cache_configurator, kv_cache_dtype
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner import decode_cuda_graph_runner as graph_runner
from sglang.srt.model_executor.runner_backend.base_graph_backend import BaseGraphBackend
from sglang.srt.platforms import current_platform
from sglang.srt.speculative import eagle_utils, ngram_worker


def missing_kernels():
    # Triton's interpreter runs SGLang's portable kernels in place of the compiled ones.
    for module in (allocation, cache_locs, cache_move, eagle, reconstruct_tree, spec_tree):
        module._is_cpu, module._is_xpu = False, True
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])
    # SGLang's batch-invariant matrix products need a GPU.
    ModelRunner.maybe_enable_batch_invariant_mode = lambda runner: None


def gpu(note):
    """Gives tree masks and FP8 caches a GPU's layout, and has the CUDA graph runner serve decode and verification."""
    eagle_utils._is_cpu = ngram_worker._is_cpu = False
    platform = copy.copy(current_platform)
    platform.is_cpu = lambda: False
    kv_cache_configurator.current_platform = kv_cache_dtype.current_platform = platform

    prepare = ModelRunner.init_cuda_graphs

    def capture(runner, **options):
        prepare(runner, **options)
        if not runner.is_draft_worker:
            runner.decode_cuda_graph_runner = graph_runner.DecodeCudaGraphRunner(runner)

    ModelRunner.init_cuda_graphs = capture
    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
    graph_runner.resolve_decode_backend = lambda runner: _Graphs(runner.attn_backend, note)
    graph_runner.get_or_create_global_graph_capture_stream = lambda: None
    graph_runner.graph_capture = lambda stream: contextlib.nullcontext(types.SimpleNamespace(stream=None))


class _Graphs(BaseGraphBackend):
    """A replay repeats the captured forward pass with the captured step, so it sees only what was written in place."""

    supports_shared_read_events = False

    def __init__(self, attention, note):
        self._attention, self._note, self._graphs = attention, note, {}

    def capture_session(self, stream):
        return contextlib.nullcontext()

    def capture_one(self, shape_key, forward_fn, capture_inputs=None, post_warmup_hook=None):
        forward_fn()
        self._graphs[shape_key] = forward_fn, self._attention.forward_metadata

    def can_run(self, forward_batch, shape_key):
        return shape_key in self._graphs

    def replay_session(self):
        return contextlib.nullcontext()

    def replay(self, shape_key, static_forward_batch):
        self._note("padded replay" if static_forward_batch.batch_size < shape_key.size else "replay")
        forward, self._attention.forward_metadata = self._graphs[shape_key]
        return forward()

    def cleanup(self):
        self._graphs.clear()
