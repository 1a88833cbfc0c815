"""vLLM's CPU platform without its compiled kernels, which chooses and validates back ends as the CUDA platform does."""

import inspect

import torch
from triton.runtime.interpreter import InterpretedFunction
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

_operators = torch.library.Library("_C", "FRAGMENT")
_operators.define("init_cpu_memory_env(int[] nodes) -> ()")
_operators.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
# vLLM 0.26 looks these up, and never calls them.
_operators.define("silu_and_mul(Tensor(a!) out, Tensor x) -> ()")
_operators.define("gelu_tanh_and_mul(Tensor(a!) out, Tensor x) -> ()")
# vLLM counts a kernel's compile-time parameters, which Triton's interpreter does not list.
InterpretedFunction.constexprs = property(
    lambda kernel: [each for each in inspect.signature(kernel.fn).parameters.values() if "constexpr" in str(each)]
)


def _gather(src_cache, dst, block_table, cu_seq_lens, batch_size, seq_starts):
    """Under context parallelism, MLA's prefill asks for the GPU's kernel."""
    from vllm._cpu_ops import gather_mla_context_cache_cpu

    gather_mla_context_cache_cpu(
        src_cache=src_cache, dst=dst, block_table=block_table, starts=seq_starts, cu_seq_lens=cu_seq_lens
    )


torch.ops._C_cache_ops.cp_gather_cache = _gather


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """The CPU's own MLA kernels can neither chunk a prompt nor reuse a prefix, so the platform turns both off.

        It also gives them pages of their own size.
        """
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        chosen = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        block_size = cache.block_size
        super().check_and_update_config(vllm_config)
        cache.block_size = block_size
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = chosen

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = selected_backend.get_class()
        hopper = DeviceCapability(9, 0)
        if reasons := backend.validate_configuration(device_capability=hopper, **attn_selector_config._asdict()):
            raise ValueError(reasons)
        return selected_backend.get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        from vllm.config import get_current_vllm_config

        return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()
