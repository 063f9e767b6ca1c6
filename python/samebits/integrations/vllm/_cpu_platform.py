"""vLLM on our CPU ops. It needs neither Triton nor vLLM's CPU build, so any vLLM wheel will do."""

import os
from typing import TYPE_CHECKING, Any

from samebits.integrations.vllm import _options

_options.require_tested_version()  # before an import that another version may lack

from vllm.platforms import cpu  # noqa: E402

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_CACHE_BYTES = 1 << 30


class CpuPlatform(cpu.CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """None of vLLM's are needed."""

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        _options.set_defaults(vllm_config)

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        super().pre_register_and_update(parser)
        _options.stand_in_for_hybrids()

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        _options.check_and_name_worker(vllm_config, f"{__package__}._cpu_worker.CpuWorker")
        if vllm_config.speculative_config is not None:
            raise _options.refusal("speculative_config needs a GPU, since vLLM's drafters do")
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # or each rank would need a NUMA node
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.parallel_config.disable_custom_all_reduce = True
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = _CACHE_BYTES
