"""The `sot` logger. Each step of SOT_LOG_LEVEL, from 1 to 4, adds one of the levels below."""

from __future__ import annotations

import logging
import os

BREAKS, GRAPHS, BYTECODE, INSTRUCTIONS = logging.INFO, logging.DEBUG, 9, 8

logger = logging.getLogger("sot")

_setting = os.environ.get("SOT_LOG_LEVEL") or "0"
if not _setting.removeprefix("-").isdecimal():
    raise ValueError(f"SOT_LOG_LEVEL must be an integer, not {_setting!r}")
if int(_setting) > 0:
    logger.setLevel((BREAKS, GRAPHS, BYTECODE, INSTRUCTIONS)[min(int(_setting), 4) - 1])
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
elif logger.level == logging.NOTSET:
    logger.setLevel(logging.WARNING)  # so that a root logger at INFO does not enable it
