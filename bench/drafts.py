"""What each drafter gains or loses on real weights, one prompt at a time. Every drafter must give the same text."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samebits import CandidateHead, Decoder
from timing import Row, report

NOTICE = (
    "The town library will close for repairs on the first of March and open again in the middle of May. During that "
    "time, readers can borrow books from the van that stops outside the market on Tuesdays and Fridays. Books that are "
    "due while the building is closed can be kept until it opens, and no fines will be charged. The children's reading "
    "hour moves to the school hall, where it starts at ten o'clock on Saturdays."
)
CODE = """def mean_length(words):
    total = 0
    for word in words:
        total += len(word)
    if len(words) == 0:
        return 0
    return total / len(words)"""
PROMPTS = {
    "editing": [
        f"Copy this notice, but change March to April:\n\n{NOTICE}",
        f"Rename the variable total to letters in this code:\n\n{CODE}",
    ],
    "summarising": [f"Summarise this notice:\n\n{NOTICE}", f"Say what this function does:\n\n{CODE}"],
    "open": ["Tell me a story about a ferry that is late.", "Why do leaves change colour in autumn?"],
}


def measure(target: Decoder, drafters: dict[str, dict[str, Any]], kind: str, **settings: Any) -> Iterator[Row]:
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS[kind]]
    prompts = target.tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    plain = None
    for name, drafting in drafters.items():
        if target.device.type == "cuda":  # grows the cache to the longest prompt, then captures each one's graphs
            for prompt in [max(prompts, key=len), *prompts]:
                target.generate([prompt], **settings, **drafting)
        start = time.perf_counter()
        results = [target.generate([prompt], **settings, **drafting)[0] for prompt in prompts]
        seconds = time.perf_counter() - start
        texts = [result.tokens for result in results]
        plain = plain or (texts, seconds)
        if texts != plain[0]:
            raise AssertionError(f"{name} changed the text")
        tokens = sum(map(len, texts))
        yield {
            "prompts": kind,
            "temperature": settings["temperature"],
            "draft": name,
            "tokens": tokens,
            "tokens_per_pass": tokens / sum(result.passes for result in results),
            "tokens_per_s": tokens / seconds,
            "speedup": plain[1] / seconds,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-head", type=Path, help="the draft model's factors, from `samebits factorize`")
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0.0, 0.7])
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--device")
    parser.add_argument("--output", type=Path, help="a CSV file to write")
    arguments = parser.parse_args()
    target, draft = (Decoder.from_pretrained(name, arguments.device) for name in (arguments.target, arguments.draft))
    drafters: dict[str, dict[str, Any]] = {"none": {}, "ngram": {"draft": "ngram"}, "model": {"draft": draft}}
    if arguments.draft_head is not None:
        head = CandidateHead.from_file(arguments.draft_head, draft.lm_head)
        drafters["model with head"] = {"draft": draft, "draft_head": head}
    rows = (
        row
        for temperature in arguments.temperatures
        for kind in PROMPTS
        for row in measure(target, drafters, kind, temperature=temperature, max_new_tokens=arguments.max_new_tokens)
    )
    report(rows, arguments.output, device="CPU" if target.device.type == "cpu" else "")


if __name__ == "__main__":
    main()
