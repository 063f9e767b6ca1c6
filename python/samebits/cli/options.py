"""Argument types that the subcommands share."""

import argparse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs an integer of 1 or more, got {text}")
    return int(text)
