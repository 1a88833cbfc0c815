"""vLLM's plug-in: with heedful installed, `--attention-backend CUSTOM` selects it."""

from __future__ import annotations

import warnings

from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

_PATH = f"{__name__}.Backend"


def register() -> None:
    """vLLM calls this in each of its processes. Another plug-in keeps the slot, whichever of the two loads first."""
    slot = AttentionBackendEnum.CUSTOM
    if slot.is_overridden() and slot.get_path() != _PATH:
        warnings.warn(
            f"vLLM's CUSTOM back end is {slot.get_path()}; set VLLM_PLUGINS=heedful to use heedful", stacklevel=1
        )
    else:
        register_backend(slot, _PATH)


def __getattr__(name: str) -> type:
    """vLLM has one slot for all kinds of model, and looks its class up while it builds a model's layers."""
    if name != "Backend":
        raise AttributeError(name)
    config = get_current_vllm_config_or_none()
    if config is not None and config.model_config is not None and config.model_config.use_mla:
        from heedful.integrations.vllm._common import IS_RECENT

        if IS_RECENT and getattr(config.model_config.hf_text_config, "index_topk", None):
            from heedful.integrations.vllm._sparse_mla import SparseMlaBackend

            return SparseMlaBackend
        from heedful.integrations.vllm._mla import MlaBackend

        return MlaBackend
    from heedful.integrations.vllm._attention import HeedfulBackend

    return HeedfulBackend
