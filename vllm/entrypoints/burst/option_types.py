"""Checks for the values of command-line options."""

from argparse import ArgumentTypeError


def whole(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def positives(text: str) -> list[int]:
    """A list with commas, in rising order."""
    return sorted({positive(part.strip()) for part in text.split(",")})
