"""Assertions about a state that is reached, or kept, over time."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
TIMEOUT = float(os.environ.get("PARITY_TIMEOUT", "30"))


def eventually(check: Callable[[], T], within: float = TIMEOUT) -> T:
    """Returns the first truthy result. A missing field or a failed assert means 'not yet'."""
    deadline, pause = time.monotonic() + within, 0.02
    while True:
        try:
            if result := check():
                return result
            failure: Exception = AssertionError(f"still {result!r} after {within} s")
        except (AssertionError, LookupError) as error:
            failure = error
        if time.monotonic() > deadline:
            raise failure
        time.sleep(pause)
        pause = min(pause * 1.5, 0.3)


def stays(check: Callable[[], object], seconds: float = 2) -> None:
    """Fails unless the check is truthy throughout."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert check()
        time.sleep(0.15)
