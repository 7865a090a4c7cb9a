"""Makes an error of what Salt's ext_pillar modules only log before they return an empty pillar."""

from __future__ import annotations

import functools
import logging
from typing import Any, Callable

from salt.exceptions import CommandExecutionError

# Failures that are logged below the level ERROR, by the start of their message.
_QUIET_FAILURES = ("Error fetching Vault secret", "Ignoring pillar stack cfg")
_COMMAND_FAILED = "failed with return code"


class _Failures(logging.Handler):
    """Keeps the failures, and passes the other records on. It drops those with a command or its
    output, which may be the secrets that the command was to fetch."""

    def __init__(self, runs_command: bool) -> None:
        super().__init__()
        self.runs_command = runs_command
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        is_failure = record.levelno >= logging.ERROR or message.startswith(_QUIET_FAILURES)
        if record.name.endswith(".cmdmod"):
            if self.runs_command and message.startswith("Command") and _COMMAND_FAILED in message:
                code = message.rpartition(_COMMAND_FAILED)[2]
                self.messages.append(f"the command {_COMMAND_FAILED}{code}")
        elif is_failure and self.runs_command:
            self.messages.append("the command did not run, or its output cannot be parsed")
        elif is_failure and (".pillar." in record.name or record.name == "salt.template"):
            self.messages.append(message.replace("Ignoring ", "", 1))
        elif logging.root.isEnabledFor(record.levelno):
            logging.root.handle(record)


def strict(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an `ext_pillar` function, so that it raises if it logs a failure."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        logger, failures = logging.getLogger("salt"), _Failures(name.startswith("cmd_"))
        level, propagate = logger.level, logger.propagate
        logger.addHandler(failures)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        try:
            pillar = function(*args, **kwargs)
        finally:
            logger.removeHandler(failures)
            logger.setLevel(level)
            logger.propagate = propagate
        if failures.messages:
            raise CommandExecutionError("; ".join(failures.messages))
        return pillar

    return call
