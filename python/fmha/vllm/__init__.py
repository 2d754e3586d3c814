"""An attention back end for vLLM, which `--attention-backend CUSTOM` selects."""

import warnings

__all__ = ["register"]


def register() -> None:
    """Takes vLLM's `CUSTOM` back end, unless another plugin has. vLLM calls this in each of its processes."""
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    custom, path = AttentionBackendEnum.CUSTOM, f"{__name__}._selector.Selector"
    if custom.is_overridden() and custom.get_path() != path:
        warnings.warn(f"vLLM's CUSTOM back end is {custom.get_path()}; set VLLM_PLUGINS=fmha for fmha's", stacklevel=2)
        return
    register_backend(custom, path)
    register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM, f"{__name__}._mla.FmhaMLAPrefill")
