"""vLLM's CPU worker, on our model and sampler."""

from typing import Any

from vllm import _cpu_ops
from vllm.v1.worker import cpu_worker, gpu_worker
from vllm.v1.worker.cpu import logits_processors, logprob

from samebits.integrations.vllm import _cpu_tables
from samebits.integrations.vllm._worker import OnSamebits


class CpuWorker(OnSamebits, cpu_worker.CPUWorker):
    prompt_logprobs = logprob
    logits_context = logits_processors.LogitsContext

    def __init__(self, **arguments: Any) -> None:
        """CPUWorker's own binds memory to a NUMA node, with an op of vLLM's CPU build."""
        gpu_worker.Worker.__init__(self, **arguments)
        vars(_cpu_ops).update({name: op for name, op in vars(_cpu_tables).items() if name.endswith("_cpu")})

    def determine_available_memory(self) -> int:
        return int(self.cache_config.kv_cache_memory_bytes)
