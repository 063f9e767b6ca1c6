"""vLLM's CUDA platform, with our options and our worker."""

from typing import TYPE_CHECKING, Any

from samebits.integrations.vllm import _options

_options.require_tested_version()  # before an import that another version may lack

from vllm.platforms.cuda import CudaPlatform  # noqa: E402

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class GpuPlatform(CudaPlatform):
    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        _options.set_defaults(vllm_config)
        super().apply_config_platform_defaults(vllm_config)

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        super().pre_register_and_update(parser)
        _options.stand_in_for_hybrids()

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        _options.check_and_name_worker(vllm_config, f"{__package__}._gpu_worker.GpuWorker")
        super().check_and_update_config(vllm_config)
