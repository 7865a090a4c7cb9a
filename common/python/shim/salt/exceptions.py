"""Salt's exceptions, with the same bases and attributes."""

from __future__ import annotations

import time
from typing import Any


def _text(message: object) -> str:
    return message.decode(errors="replace") if isinstance(message, bytes) else str(message)


def get_error_message(error: BaseException) -> Any:
    return next(iter(error.args), "")


class SaltException(Exception):
    def __init__(self, message: object = "") -> None:
        self.message = self.strerror = str(message)
        super().__init__(self.message)

    def pack(self) -> dict[str, Any]:
        return {"message": str(self), "args": self.args}


class CommandExecutionError(SaltException):
    """A function failed. `info` is shown after the message."""

    def __init__(self, message: object = "", info: Any = None) -> None:
        self.error = _text(message)
        self.info = info
        if isinstance(info, dict):
            info = info.copy()
            info.pop("changes", None)
        self.strerror_without_changes = self._with(info)
        super().__init__(self._with(self.info))

    def _with(self, info: object) -> str:
        if not info:
            return self.error
        from salt import _nested

        sentence = self.error if self.error[-1:] in ".?!" else f"{self.error}."
        return (sentence and f"{sentence} ") + f"Details:\n\n{_nested.text(info)}"


class SaltRenderError(SaltException):
    """Rendering failed. The lines of `buf` around `line_num` are shown after the message."""

    def __init__(
        self,
        message: object,
        line_num: int | None = None,
        buf: str = "",
        marker: str = "    <" + "=" * 22,
        trace: str | None = None,
    ) -> None:
        from salt.utils.stringutils import get_context

        self.error, self.line_num, self.buffer = message, line_num, buf
        self.context = get_context(buf, line_num, marker=marker) if line_num and buf else ""
        super().__init__(
            _text(message)
            + (f"\n{trace}\n" if trace else "")
            + (f"; line {line_num}\n\n{self.context}" if self.context else "")
        )


class FileLockError(SaltException):
    def __init__(self, message: object, time_start: float | None = None) -> None:
        super().__init__(message)
        self.time_start = time.time() if time_start is None else time_start


class GitLockError(SaltException):
    def __init__(self, errno: int, message: object) -> None:
        super().__init__(message)
        self.errno = errno


class SaltClientTimeout(SaltException):
    def __init__(self, message: object, jid: str | None = None) -> None:
        super().__init__(message)
        self.jid = jid


class SaltSystemExit(SystemExit):
    def __init__(self, code: int = 0, msg: str | None = None) -> None:
        super().__init__(msg)


class SaltCloudException(SaltException): ...


class SaltCloudSystemExit(SaltCloudException):
    def __init__(self, message: object, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class AuthenticationError(SaltException): ...


class AuthorizationError(SaltException): ...


class CommandNotFoundError(SaltException): ...


class EauthAuthenticationError(SaltException): ...


class FileserverConfigError(SaltException): ...


class GitRemoteError(SaltException): ...


class LoaderError(SaltException): ...


class MinionError(SaltException): ...


class NotImplemented(SaltException): ...


class PkgParseError(SaltException): ...


class PublishError(SaltException): ...


class SaltCacheError(SaltException): ...


class SaltClientError(SaltException): ...


class SaltConfigurationError(SaltException): ...


class SaltDaemonNotRunning(SaltException): ...


class SaltDeserializationError(SaltException): ...


class SaltMasterError(SaltException): ...


class SaltMasterUnresolvableError(SaltException): ...


class SaltNoMinionsFound(SaltException): ...


class SaltReqTimeoutError(SaltException): ...


class SaltRunnerError(SaltException): ...


class SaltValidationError(SaltException): ...


class SaltWheelError(SaltException): ...


class TemplateError(SaltException): ...


class TimedProcTimeoutError(SaltException): ...


class TimeoutError(SaltException): ...


class TokenAuthenticationError(SaltException): ...


class TokenExpiredError(SaltException): ...


class UnsupportedAlgorithm(SaltException): ...


class SaltInvocationError(SaltException, TypeError): ...


class InvalidKeyError(SaltException, ValueError): ...


class ArgumentValueError(CommandExecutionError): ...


class CheckError(CommandExecutionError): ...


class CodePageError(CommandExecutionError): ...


class InvalidConfigError(CommandExecutionError): ...


class InvalidEntityError(CommandExecutionError): ...


class SaltCloudConfigError(SaltCloudException): ...


class SaltCloudExecutionFailure(SaltCloudException): ...


class SaltCloudExecutionTimeout(SaltCloudException): ...


class SaltCloudNotFound(SaltCloudException): ...


class SaltCloudPasswordError(SaltCloudException): ...
