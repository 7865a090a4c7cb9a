"""`cmd.run` and its kin for pillar and runners, in a Python that has no Salt."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

# These only choose what Salt logs, and nothing is logged here.
_LOGGING = ("ignore_retcode", "output_loglevel", "hide_output", "log_callback")

# The part of `cmd.run_all`'s result that each function returns.
_PARTS = {
    "cmd.retcode": "retcode",
    "cmd.run": "stdout",
    "cmd.run_stderr": "stderr",
    "cmd.run_stdout": "stdout",
    "cmd.shell": "stdout",
}


def call(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    options = {key: value for key, value in kwargs.items() if key not in _LOGGING}
    if name == "cmd.shell":
        options.setdefault("python_shell", True)
    if name in ("cmd.run", "cmd.shell"):
        options["redirect_stderr"] = True
    result = _run(*args, **options)
    return result[_PARTS[name]] if name in _PARTS else result


def _run(
    cmd: str | Sequence[str],
    cwd: str | None = None,
    stdin: str | None = None,
    *,
    shell: str = "/bin/sh",
    python_shell: bool | None = False,
    env: Mapping[str, object] | None = None,
    rstrip: bool = True,
    timeout: float | None = None,
    redirect_stderr: bool = False,
) -> dict[str, Any]:
    if python_shell:
        words = [shell, "-c", cmd if isinstance(cmd, str) else shlex.join(cmd)]
    else:
        words = shlex.split(cmd) if isinstance(cmd, str) else [str(word) for word in cmd]
    variables = {name: str(value) for name, value in (env or {}).items()}
    with subprocess.Popen(
        words,
        cwd=cwd,
        env={**os.environ, "LC_ALL": "C", **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if redirect_stderr else subprocess.PIPE,
    ) as child:
        try:
            output = child.communicate((stdin or "").encode(), timeout)
        except subprocess.TimeoutExpired:
            child.kill()
            # The original error quotes the command, which may hold a secret.
            raise TimeoutError(f"the command ran for more than {timeout} s") from None
    stdout, stderr = ((stream or b"").decode(errors="replace") for stream in output)
    if rstrip:
        stdout, stderr = stdout.rstrip(), stderr.rstrip()
    return {"pid": child.pid, "retcode": child.returncode, "stdout": stdout, "stderr": stderr}
