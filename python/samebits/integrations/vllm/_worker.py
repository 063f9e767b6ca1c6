"""What our GPU and CPU workers add to vLLM's."""

from types import ModuleType
from typing import Any

from vllm.config import replace
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry

from samebits.integrations.vllm import _logprobs
from samebits.integrations.vllm._loader import Loader
from samebits.integrations.vllm._options import LOAD_FORMAT
from samebits.integrations.vllm._sampler import Sampler


class OnSamebits:
    """It goes before vLLM's worker among a class's bases."""

    prompt_logprobs: ModuleType
    """The module in which vLLM's runner scores prompts. It has no hook, so two of its functions are replaced."""
    logits_context: type
    model_runner: Any
    vllm_config: Any

    def load_model(self, **options: Any) -> None:
        register_model_loader(LOAD_FORMAT)(Loader)
        load_config = self.vllm_config.load_config
        load_config.model_loader_extra_config = {"load_config": replace(load_config)}
        load_config.load_format = LOAD_FORMAT
        super().load_model(**options)  # type: ignore[misc]
        runner = self.model_runner
        runner.sampler = runner.rejection_sampler = Sampler(
            runner.sampler,
            self.logits_context,
            self.vllm_config.model_config.seed,
            self.vllm_config.num_speculative_tokens,
        )
        runner.jit_warmup_registry = JitWarmupRegistry(self.vllm_config)  # or its sampler would compile for a minute
        vars(self.prompt_logprobs).update(
            compute_topk_scores=_logprobs.of_prompt, compute_token_logprobs=_logprobs.log_probs
        )

    def execute_model(self, scheduler_output: Any) -> Any:
        self.model_runner.sampler.follow(scheduler_output)
        return super().execute_model(scheduler_output)  # type: ignore[misc]
