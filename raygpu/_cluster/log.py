"""raygpu's own lines. They show without any logging set-up, and go to the user's handlers where there are some."""

from __future__ import annotations

import logging
import sys

_logger = logging.getLogger("raygpu")


def say(text: str) -> None:
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)
    if _logger.hasHandlers():
        _logger.info("%s", text)
    elif _logger.isEnabledFor(logging.INFO):
        print(f"raygpu: {text}", file=sys.stderr, flush=True)
