"""Imports what the `hf` extra installs, at the first use, so that `import samebits` needs only torch."""

import importlib
from typing import Any


def import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"this needs {name}: install samebits with its hf extra, `pip install '.[hf]'`") from error
