"""Writes a run file so that whatever stops the program, the file holds every result that was finished."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from samebits._text import FileName
from samebits.decoder.results import Generation
from samebits.decoder.runs.format import Header, Key, Question, Run, parse_run, result_line
from samebits.decoder.runs.origin import first_difference


def _is_at(file: BinaryIO, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())


class RunWriter:
    """It holds a lock on the file, and changes nothing in it before `begin` has accepted it."""

    def __init__(self, path: FileName) -> None:
        self._name, self._path = path, Path(os.path.realpath(path))
        self._is_new = not self._path.exists()
        if path == "-" or not (self._is_new or self._path.is_file()) or (self._is_new and os.path.exists(path)):
            raise OSError(f"cannot write {path}: it needs to be a plain file, so that a run can go on in it")
        try:
            self._file: BinaryIO = open(self._path, "a+b", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise OSError(f"cannot write {path}: {error.strerror}") from error
        try:
            self._lock(self._file, self._path)
            self._earlier = self._read()
        except BaseException:
            self._file.close()
            raise
        self._header = ""
        self._lines: dict[Key, str] = {}
        self.failed = 0

    def __enter__(self) -> "RunWriter":
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_new and not self._header:
            self._path.unlink(missing_ok=True)
        self._file.close()

    def __len__(self) -> int:
        return len(self._lines)

    def require_origin(self, **ours: object) -> None:
        """Refuses a file whose header differs in any of these fields."""
        if self._earlier and (difference := first_difference(self._earlier.header, ours)):
            raise ValueError(f"{self._name} was made with {difference}. Choose another output, or delete that one")

    def missing(self, header: Header, questions: Sequence[Question]) -> list[Question]:
        """Those that have no result yet, if the file belongs to this run."""
        self.require_origin(**asdict(header))
        wanted = {question.key: question for question in questions}
        for found, answer, line in self._earlier.records if self._earlier else ():
            if (question := wanted.pop(found.key, None)) is None or question[1:] != found[1:]:
                raise ValueError(f"{found.name} is damaged: it repeats a result, or is none of this run's")
            self._lines[found.key] = line
            self.failed += answer["stop_reason"] == "error"
        return list(wanted.values())

    def begin(self, header: Header) -> None:
        self._header = self._earlier.header_text if self._earlier else header.line()
        self._earlier = None
        self._rewrite()

    def add(self, question: Question, result: Generation) -> None:
        line = result_line(question, result)
        self._write(self._file, f"{line}\n".encode())
        if not _is_at(self._file, self._path):
            raise OSError(
                f"{self._name} was moved or replaced during the run. The same command goes on with what it holds"
            )
        self._lines[question.key] = line
        self.failed += result.error is not None

    def finish(self) -> None:
        """Puts the results in the input's order, so that every run of it ends with the same bytes."""
        self._lines = dict(sorted(self._lines.items()))
        self._rewrite()

    def _lock(self, file: BinaryIO, path: Path) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pass
        else:
            if _is_at(file, path):  # or its owner has just replaced it
                return
        raise OSError(f"cannot write {self._name}: another run is writing it")

    def _read(self) -> Run | None:
        self._file.seek(0)
        data = self._file.read()
        if not data.strip():
            return None
        try:
            return parse_run(data, self._name)
        except ValueError as error:
            raise ValueError(f"{error}. Nothing was written to it") from None

    def _write(self, file: BinaryIO, data: bytes) -> None:
        try:
            while data:
                data = data[file.write(data) :]
        except OSError as error:
            raise OSError(f"cannot write {self._name}: {error.strerror}") from error

    def _rewrite(self) -> None:
        """Through a new file, which takes the old one's place only once it is whole."""
        data = "".join(f"{line}\n" for line in (self._header, *self._lines.values())).encode()
        self._file.seek(0)
        if self._file.read() == data:
            return
        descriptor, name = tempfile.mkstemp(prefix=f".{self._path.name}.", dir=self._path.parent)
        new = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        try:
            self._lock(new, Path(name))
            self._write(new, data)
            os.fsync(descriptor)
            shutil.copymode(self._path, name)
            os.replace(name, self._path)
        except BaseException:
            new.close()
            Path(name).unlink(missing_ok=True)
            raise
        self._file.close()
        self._file = new
