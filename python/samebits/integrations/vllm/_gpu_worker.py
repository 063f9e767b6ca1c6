"""vLLM's GPU worker, on our model and sampler."""

from vllm.v1.worker.gpu.sample import prompt_logprob
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu_worker import Worker

from samebits.integrations.vllm._worker import OnSamebits


class GpuWorker(OnSamebits, Worker):
    prompt_logprobs = prompt_logprob
    logits_context = LogitsContext
