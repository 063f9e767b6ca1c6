"""`samebits generate --input --output`: a file of prompts to a run file."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from samebits import __version__
from samebits.cli.progress import describe_speed, progress_bar
from samebits.cli.terminal import printable
from samebits.decoder import Decoder, Stream
from samebits.decoder.requests import Request
from samebits.decoder.runs.format import Header, Question, input_digest
from samebits.decoder.runs.origin import arithmetic_of, digests_of
from samebits.decoder.runs.prompts import questions_of, read_prompts
from samebits.decoder.runs.server import Server
from samebits.decoder.runs.writer import RunWriter
from samebits.decoder.stops import Pieces
from samebits.models.config import ModelConfig
from samebits.models.folder import downloaded_commit
from samebits.ops.device import resolve_device


def _stream(decoder: Decoder, questions: Sequence[Question], drafting: dict[str, Any]) -> Stream:
    def prepare(config: ModelConfig) -> list[Request]:
        pieces = Pieces(decoder.tokenizer)
        return [
            Request(question.name, question.prompt_tokens, question.settings, config.context, pieces, index)
            for index, question in enumerate(questions)
        ]

    return Stream(decoder._engine, prepare, decoder._drafting(**drafting))


def run(
    arguments: argparse.Namespace, settings: dict[str, Any], load: Callable[[], tuple[Decoder, dict[str, Any]]]
) -> int:
    lines = read_prompts(arguments.input)
    origin = {"release": __version__, "quantize": arguments.quantize, **arithmetic_of(resolve_device(arguments.device))}
    with RunWriter(arguments.output) as writer:
        writer.require_origin(**origin)  # before the wait for a model
        decoder, drafting = load()
        questions = list(questions_of(lines, decoder, settings))
        header = Header(
            model=arguments.model, revision=downloaded_commit(arguments.model, arguments.revision), **origin,
            **digests_of(decoder), input_digest=input_digest(questions), results=len(questions),
        )  # fmt: skip
        missing = writer.missing(header, questions)
        earlier, tokens, passes, start = len(writer), 0, 0, time.perf_counter()
        server = None if arguments.server is None else Server(arguments.server, decoder.tokenizer)
        with _stream(decoder, missing, drafting) if server is None else server.results(missing) as stream:
            writer.begin(header)
            try:
                with progress_bar(len(questions), earlier) as bar:
                    for index, result in stream:
                        writer.add(missing[index], result)
                        tokens, passes = tokens + len(result.tokens), passes + result.passes
                        bar.update()
            except KeyboardInterrupt:
                print(
                    f"\n{len(writer)} of {len(questions)} results are saved. The same command goes on.",
                    end="",
                    file=sys.stderr,
                )
                raise
        seconds = time.perf_counter() - start
        writer.finish()

    kept = f", {earlier} of them from before" if earlier else ""
    print(printable(f"{arguments.output} holds all {len(questions)} results{kept}", sys.stdout))
    if missing and server is None:
        print(describe_speed(tokens, passes, seconds, decoder, arguments.quantize))
    if writer.failed:
        print(f'{writer.failed} of them FAILED: they have the stop reason "error", and say why')
    return 1 if writer.failed else 0
