"""Stand-ins for the steps of `generate` that let padding or other prompts into a prompt's text.

`generate` calls them in the order below, each with the call's own copy of the generation configuration.
"""

import copy
import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from samebits.integrations.transformers._positions import fixed_rope_length
from samebits.integrations.transformers._sampling import Draw, EachPrompt, TopP, unpadded

_CALL = "_samebits_call"
# These read neither the ids nor a sum. The last calls the user's function, which expects the ids as they were passed.
_ON_THE_BATCH = ("TemperatureLogitsWarper", "TopKLogitsWarper", "PrefixConstrainedLogitsProcessor")
# Any other processor that the user built may hold state for each row, or the padded length, so it gets the batch too.
_STATELESS = (
    "EpsilonLogitsWarper", "EtaLogitsWarper", "ForcedEOSTokenLogitsProcessor", "LogitNormalization",
    "MinLengthLogitsProcessor", "MinPLogitsWarper", "NoBadWordsLogitsProcessor", "NoRepeatNGramLogitsProcessor",
    "RepetitionPenaltyLogitsProcessor", "SequenceBiasLogitsProcessor", "TopHLogitsWarper", "TypicalLogitsWarper",
    "WatermarkLogitsProcessor",
)  # fmt: skip


@dataclass
class _Call:
    """What one step learns and a later one needs."""

    totals: list[str]
    """The settings in force that bound the prompt and the new tokens together, and so count padding."""
    is_padded: bool = False
    pads: list[int] = field(default_factory=list)
    """For each prompt, the padding before the ids that processors see."""
    draw: Draw | None = None


def _refuse(what: str, advice: str) -> None:
    raise ValueError(f"samebits cannot give a prompt the text that it has alone with {what}; {advice}")


def _prepare_generated_length(model: Any, generation_config: Any, **given: Any) -> Any:
    config, width, totals = generation_config, given["input_ids_length"], []
    if config.min_length and config.min_new_tokens is None and width == 0:  # with ids, it is served
        totals.append("min")
    config = type(model)._prepare_generated_length(model, generation_config=config, **given)
    is_capped = config.max_length == getattr(model.config, "max_position_embeddings", None)
    if config.max_new_tokens is None and (is_capped or not given["has_default_max_length"]):
        totals.append("max")
    if not config.is_assistant:  # whose tokens are only drafts
        setattr(config, _CALL, _Call(totals))
    return config


def _tokens(prompt: Tensor) -> tuple[int, ...]:
    """The prompt's ids, or a digest of the embeddings or features that stand in for them."""
    if prompt.is_floating_point():
        return tuple(hashlib.blake2b(prompt.detach().float().cpu().numpy().tobytes()).digest())
    return tuple((prompt.long() % 2**32).flatten().tolist())


def _refuse_what_follows_the_batch(model: Any, config: Any, prompts: list[Tensor], call: _Call, width: int) -> None:
    if len(prompts) > 1:
        alone = "pass one prompt at a time"
        if config.token_healing:
            _refuse("token_healing", alone)
        if config.num_beams > 1 and config.do_sample:
            _refuse("num_beams and do_sample together", alone)
        if config.stop_strings and config.pad_token_id is None and config.eos_token_id is None:
            _refuse("stop_strings and no token to fill a finished row", "pass pad_token_id")
        # Beam search calls torch's log_softmax, whose order of sums on a GPU follows a row's 16-byte alignment.
        if config.num_beams > 1 and prompts[0].is_cuda and config.num_beams * _vocab_size(model) % 4:
            _refuse(f"num_beams={config.num_beams} and this vocabulary size", f"use a multiple of 4 beams, or {alone}")
    if (limit := fixed_rope_length(model)) is not None:
        steps, lengths = config.max_length - width, [prompt.shape[1] for prompt in prompts]
        if config.prefill_chunk_size and max(lengths) > limit:
            _refuse(f"prefill_chunk_size and a rope that changes past {limit} tokens", "leave it out")
        # Phi-3 has this setting. It rebuilds its cache when the padded ids, not a prompt's own, pass the limit.
        rebuilds = hasattr(model.config, "original_max_position_embeddings")
        if rebuilds and call.is_padded and any(length <= limit < length + steps for length in lengths):
            _refuse(f"padding and a text that may grow past {limit} tokens, where rope changes", "do not pad it")


def _vocab_size(model: Any) -> int:
    return int(model.config.get_text_config(decoder=True).vocab_size)


def _processors_alone(model: Any, config: Any, given: dict[str, Any], index: int, prompt: Tensor, pad: int) -> Any:
    """The processors that `generate` would have built for this prompt alone."""
    config = copy.copy(config)
    config.max_length -= pad
    if config.min_new_tokens is not None:
        config.min_length -= pad
    own = {"input_ids_seq_length": given["input_ids_seq_length"] - pad, "encoder_input_ids": prompt, "model_kwargs": {}}
    for name in ("negative_prompt_ids", "negative_prompt_attention_mask"):
        if given.get(name) is not None and len(given[name]) > 1:
            own[name] = given[name][index : index + 1]
    return type(model)._get_logits_processor(model, generation_config=config, **given | own)


def _needs_each_prompt(processor: Any, users: list[Any]) -> bool:
    name = type(processor).__name__
    if any(processor is theirs for theirs in users):
        is_stock = name in _STATELESS and type(processor) is getattr(transformers, name)
        return is_stock and getattr(processor, "prompt_ignore_length", None) is None
    return name not in _ON_THE_BATCH


def _get_logits_processor(model: Any, generation_config: Any, **given: Any) -> Any:
    config, call = generation_config, getattr(generation_config, _CALL, None)
    processors = type(model)._get_logits_processor(model, generation_config=config, **given)
    if call is None:
        return processors

    inputs, width = given["encoder_input_ids"], given["input_ids_seq_length"]
    copies = max(config.num_beams, config.num_return_sequences)
    prompts, call.pads = list(inputs.split(1)), [0] * len(inputs)
    mask = given["model_kwargs"].get("attention_mask")
    if mask is not None and mask.ndim == 2 and mask.shape[1] >= inputs.shape[1]:
        live = mask[::copies, -inputs.shape[1] :].bool()
        prompts = [prompt[:, row] for prompt, row in zip(prompts, live.to(inputs.device), strict=True)]
        if not model.config.is_encoder_decoder:
            if not live[:, -1].all():
                _refuse("padding on the right", 'set the tokenizer\'s padding_side to "left"')
            call.is_padded = not live.all()
            call.pads = (live[:, live.shape[1] - width :].cumsum(1) == 0).sum(1).tolist()
    _refuse_what_follows_the_batch(model, config, prompts, call, width)

    alone: list[Any] = []
    for place, processor in enumerate(processors):
        if type(processor) is transformers.TopPLogitsWarper:
            processors[place] = TopP(processor)
        elif _needs_each_prompt(processor, given["logits_processor"]):
            pairs = enumerate(zip(prompts, call.pads, strict=True))
            alone = alone or [_processors_alone(model, config, given, index, *pair) for index, pair in pairs]
            processors[place] = EachPrompt([each[place] for each in alone], call.pads)
    if config.do_sample and config.num_beams == 1:
        call.draw = Draw([tokens for tokens in map(_tokens, prompts) for _ in range(copies)], width, inputs.device)
        processors.append(call.draw)
        config.do_sample = False  # which also makes drafts be checked against the token that Draw chose
    return processors


class _AfterEachStep(transformers.StoppingCriteria):
    """Restores the step's scores before any other criterion reads them, and looks for stop strings."""

    def __init__(self, call: _Call, stop_strings: list[Any]) -> None:
        self.call, self.stop_strings = call, stop_strings

    def __call__(self, input_ids: Tensor, scores: Any, **options: Any) -> Any:
        if self.call.draw:
            self.call.draw.restore(scores)
        done = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        for criterion in self.stop_strings:
            done |= torch.cat([criterion(ids, scores, **options) for ids in unpadded(input_ids, self.call.pads)])
        return done


def _get_stopping_criteria(model: Any, generation_config: Any, **given: Any) -> Any:
    call = vars(generation_config).pop(_CALL, None)
    criteria = type(model)._get_stopping_criteria(model, generation_config=generation_config, **given)
    if call is None:
        return criteria
    # lm-eval-harness, whose criteria have this attribute, adds the padded length to max_length itself.
    if call.is_padded and not any(hasattr(criterion, "initial_decoder_input_length") for criterion in criteria):
        for bound in call.totals:
            _refuse(f"{bound}_length, which counts padding", f"pass {bound}_new_tokens")
    strings = [each for each in criteria if call.is_padded and type(each) is transformers.StopStringCriteria]
    ours: Any = _AfterEachStep(call, strings)
    if generation_config.pad_token_id is not None:
        ours.eos_token_id = None  # `generate` fills a finished row with padding only if a criterion has this name
    return StoppingCriteriaList([ours, *(each for each in criteria if each not in strings)])


def _get_candidate_generator(model: Any, generation_config: GenerationConfig, **given: Any) -> Any:
    without = "leave out assistant_model and prompt_lookup_num_tokens"
    if generation_config.stop_strings:
        _refuse("drafts and stop_strings, which transformers misses inside a draft", without)
    if (limit := fixed_rope_length(model)) is not None and generation_config.max_length > limit:
        _refuse(f"drafts and a rope that changes past {limit} tokens", without)
    if given["model_kwargs"].get("attention_mask", ...) is None:
        # `generate` has dropped a mask of ones, and an assistant would take any padding token in the text for a gap.
        given["model_kwargs"] = given["model_kwargs"] | {"attention_mask": torch.ones_like(given["input_ids"])}
    given["logits_processor"] = LogitsProcessorList(p for p in given["logits_processor"] if not isinstance(p, Draw))
    return type(model)._get_candidate_generator(model, generation_config=generation_config, **given)


STEPS: dict[str, Any] = {
    step.__name__: step
    for step in (_prepare_generated_length, _get_logits_processor, _get_stopping_criteria, _get_candidate_generator)
}


def has_stock_loop(model: GenerationMixin) -> bool:
    """Speech and music models bring loops of their own, in which a row is not a text."""
    is_stock = all(getattr(type(model), name) is getattr(GenerationMixin, name) for name in ("generate", "_sample"))
    return is_stock and all(hasattr(model, name) for name in STEPS)
