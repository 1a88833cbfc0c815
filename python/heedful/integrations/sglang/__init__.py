"""The plug-in behind SGLang's `--attention-backend heedful`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

NAME = "heedful"


def register() -> None:
    """SGLang calls this in each of its processes, whatever back end was chosen, so it only adds names and a hook."""
    from sglang.srt.arg_groups import choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    choices.add_attention_backend_choices([NAME])
    choices.add_deterministic_attention_backend_choices([NAME])
    # SGLang runs DeepSeek deterministically only with the back ends on this list.
    choices.add_radix_supported_deterministic_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_make_backend)
    register_resolution_hook("handle_model_specific_adjustments")(_admit_gpt_oss)


def _make_backend(runner: Any) -> Any:
    from heedful.integrations.sglang._backend import HeedfulBackend

    return HeedfulBackend(runner)


def _admit_gpt_oss(server_args: Any, adjust_for_model: Callable[[Any], None]) -> None:
    """SGLang keeps a closed list of the back ends that have sinks, so gpt-oss gets the settings of one on that list."""
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    if (
        resolving_view(server_args).attention_backend != NAME
        or model_config_of(server_args).hf_config.architectures[0] != "GptOssForCausalLM"
    ):
        adjust_for_model(server_args)
        return
    declare_resolution(server_args, NAME, attention_backend="triton")
    adjust_for_model(server_args)
    declare_resolution(server_args, NAME, attention_backend=NAME)
