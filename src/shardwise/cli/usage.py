"""A user's mistakes, and the argument types that catch them."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

Number = TypeVar("Number", int, float)


class UsageError(Exception):
    """A mistake in the command line or in a file that it names. Shown as one message, without a traceback."""


def at_least(minimum: Number) -> Callable[[str], Number]:
    """An argparse type for finite numbers of `minimum`'s type: `type=at_least(1)` or `type=at_least(0.0)`."""
    kind = type(minimum)

    def parse(text: str) -> Number:
        try:
            if minimum <= (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"expected {noun} of at least {minimum:g}, not {text!r}")

    return parse
