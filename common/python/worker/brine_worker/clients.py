"""Salt's `LocalClient` and `RunnerClient`, which here run Brine's jobs and runners."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from brine_worker import host, session

# These tune Salt's transport, or what its client prints.
_IGNORED = ("gather_job_timeout", "listen", "show_jid", "show_timeout", "verbose")

_POLL_SECONDS = 0.1


class _Client:
    def __init__(self, *_: object, **__: object) -> None:
        """The arguments name a configuration, and the client is always of the running master."""
        self.opts = host.opts()

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def destroy(self) -> None:
        """There is no connection to close."""


def _job(
    request: str,
    tgt: object,
    fun: str,
    arg: Iterable[object] | None = (),
    timeout: float | None = None,
    tgt_type: str = "glob",
    ret: str = "",
    jid: str = "",
    kwarg: Mapping[str, object] | None = None,
    *,
    expr_form: str | None = None,
    batch: int | str | None = None,
    subset: int | None = None,
    **others: object,
) -> dict[str, Any]:
    unsupported = {"ret": ret, "jid": jid, **others}
    for name, value in unsupported.items():
        if value and name not in _IGNORED:
            raise TypeError(f"Brine's LocalClient does not support `{name}`")
    job = {
        "tgt": tgt,
        "fun": fun,
        "arg": [arg] if isinstance(arg, str) else list(arg or ()),
        "timeout": timeout or host.opts().get("timeout"),
        "tgt_type": expr_form or tgt_type,
        "kwarg": kwarg,
        "batch": batch and str(batch),
        "subset": subset,
    }
    results: dict[str, Any] = host.request(request, job)
    return results


def _entries(results: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for target, entry in results["returns"].items():
        yield {target: {**entry, "jid": results["jid"]}}


def _runner(name: str, argument: object) -> Any:
    return session.current().functions("runners")[name](argument)


class LocalClient(_Client):
    """The methods that iterate yield nothing until the whole job has ended."""

    def cmd(self, *args: Any, full_return: bool = False, **kwargs: Any) -> dict[str, Any]:
        """Each target's return, or False if it has none."""
        results = _job("run_job", *args, **kwargs)
        returns: dict[str, Any] = dict.fromkeys(results["missing"], False)
        for entries in _entries(results):
            returns.update({key: it if full_return else it["ret"] for key, it in entries.items()})
        return returns

    def cmd_async(
        self, tgt: object, fun: str, arg: Any = (), tgt_type: str = "glob", **kwargs: Any
    ) -> str | int:
        """The job's id, or 0 if nothing matches."""
        return _job("start_job", tgt, fun, arg, tgt_type=tgt_type, **kwargs)["jid"] or 0

    def run_job(
        self, tgt: object, fun: str, arg: Any = (), tgt_type: str = "glob", **kwargs: Any
    ) -> dict[str, Any]:
        """Starts a job. The result is empty if nothing matches."""
        jid = self.cmd_async(tgt, fun, arg, tgt_type, **kwargs)
        return {"jid": jid, "minions": _runner("jobs.list_job", jid)["Minions"]} if jid else {}

    def get_cli_returns(self, jid: str, *_: object, **__: object) -> Iterator[dict[str, Any]]:
        """Waits for all of a job's targets, whichever the other arguments name."""
        while _runner("jobs.list_job", jid)["Counts"].keys() & {"running", "waiting"}:
            time.sleep(_POLL_SECONDS)
        for target, entry in self.get_cache_returns(jid).items():
            yield {target: entry}

    get_iter_returns = get_cli_returns

    def get_cache_returns(self, jid: str) -> dict[str, Any]:
        """The returns that have arrived."""
        results = _runner("jobs.list_job", jid)["Result"]
        return {key: {"ret": it["return"], "retcode": it["retcode"]} for key, it in results.items()}

    def cmd_subset(
        self, tgt: object, fun: str, arg: Any = (), tgt_type: str = "glob", **kwargs: Any
    ) -> dict[str, Any]:
        return self.cmd(tgt, fun, arg, tgt_type=tgt_type, **{"subset": 3, **kwargs})

    def cmd_batch(
        self, tgt: object, fun: str, arg: Any = (), tgt_type: str = "glob", **kwargs: Any
    ) -> Iterator[dict[str, Any]]:
        results = _job("run_job", tgt, fun, arg, tgt_type=tgt_type, **{"batch": "10%", **kwargs})
        return ({target: entry["ret"]} for target, entry in results["returns"].items())

    def cmd_iter(
        self, *args: Any, expect_minions: bool = False, **kwargs: Any
    ) -> Iterator[dict[str, Any]]:
        results = _job("run_job", *args, **kwargs)
        yield from _entries(results)
        if expect_minions:
            yield from ({target: {"failed": True}} for target in results["missing"])

    cmd_iter_no_block = cmd_iter

    def cmd_full_return(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {key: it for entry in self.cmd_iter(*args, **kwargs) for key, it in entry.items()}


def get_local_client(*_: object, **__: object) -> LocalClient:
    return LocalClient()


class RunnerClient(_Client):
    @property
    def functions(self) -> Mapping[str, Any]:
        return session.current().functions("runners")

    def cmd(
        self,
        fun: str,
        arg: Iterable[object] | None = None,
        pub_data: object = None,
        kwarg: Mapping[str, object] | None = None,
        print_event: bool = True,
        full_return: bool = False,
    ) -> Any:
        args, kwargs = [], dict(kwarg or {})
        for value in arg or ():
            name, is_keyword, text = value.partition("=") if isinstance(value, str) else ("",) * 3
            if is_keyword and name.isidentifier():
                kwargs[name] = _parsed(text)
            else:
                args.append(value)
        returned = self.functions[fun](*args, **kwargs)
        return (
            {"fun": f"runner.{fun}", "return": returned, "success": True}
            if full_return
            else returned
        )


def _parsed(text: str) -> object:
    """As on a command line, text is YAML only if it looks like a scalar, a list or a map."""
    try:
        value = host.load_yaml(text)
    except ValueError:
        return text
    is_literal = isinstance(value, (bool, int, float)) or text.startswith(("[", "{"))
    return value if is_literal else text


class JidEvent:
    """A runner's `__jid_event__`."""

    def fire_event(self, data: object, tag: str) -> bool:
        prefix = session.current().variables.get("__tag__", "salt/run")
        return bool(host.request("fire_event", {"tag": f"{prefix}/{tag}", "data": data}))
