"""Sends the records of `logging` to Brine's log, and adds the levels that Salt has."""

from __future__ import annotations

import functools
import logging
from typing import Any

from brine_worker import values
from brine_worker.channel import Channel, message

_SALT_LEVELS = {"garbage": 1, "trace": 5, "profile": 15}
_MAX_TEXT = 16 << 10


class _Logger(logging.Logger):
    def _log(self, *args: Any, exc_info_on_loglevel: int | None = None, **kwargs: Any) -> None:
        if exc_info_on_loglevel is not None and self.isEnabledFor(exc_info_on_loglevel):
            kwargs["exc_info"] = True
        super()._log(*args, **kwargs)


class Handler(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self.setFormatter(logging.Formatter("%(name)s: %(message)s"))
        logging.setLoggerClass(_Logger)
        for name, level in _SALT_LEVELS.items():
            logging.addLevelName(level, name.upper())
            setattr(logging, name.upper(), level)
            setattr(logging.Logger, name, functools.partialmethod(logging.Logger.log, level))

    def install(self, level: int) -> None:
        """Also undoes what an earlier session did to the root logger."""
        logging.root.handlers = [self]
        logging.root.setLevel(level)
        logging.disable(logging.NOTSET)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)[:_MAX_TEXT]
            if self._channel.is_forked:
                print(text)
            else:
                level = values.encode(record.levelno)
                self._channel.send(message(log=values.encode(text), level=level))
        except Exception:
            self.handleError(record)
