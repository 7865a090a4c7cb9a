"""The requests that Brine makes within a session. Each returns its reply."""

from __future__ import annotations

import functools
import linecache
import os
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from brine_worker import errors, host, values
from brine_worker.channel import Message, message
from brine_worker.errors import Absent, Refused
from brine_worker.lazy import LazyList, LazyMap
from brine_worker.session import Found, Session

# The flag of a code object that has `**kwargs`.
_CO_VARKEYWORDS = 0x08


def _reply(value: object) -> bytes:
    return message(value=values.encode(value))


def _returned(value: object, name: str, function: object) -> bytearray:
    try:
        return values.encode(value, f"the return of {name}")
    except values.NotData as error:
        raise Refused(str(error), function) from None


def _takes_any_keyword(function: Callable[..., Any]) -> bool:
    if isinstance(function, FunctionType) and not vars(function):
        return bool(function.__code__.co_flags & _CO_VARKEYWORDS)
    from brine_worker import signatures

    return signatures.takes_any_keyword(function)


def _fetched_once(name: str, default: object) -> Callable[[], Any]:
    return functools.lru_cache(1)(lambda: host.ask("variable", name=name) or default)


def call(session: Session, request: Message) -> bytes:
    kind, name, kwargs = request["kind"], request["name"], request["kwargs"]
    variables = request["variables"]
    if kind == "states":
        variables.setdefault("__running__", LazyMap(_fetched_once("__running__", {})))
        variables.setdefault("__lowstate__", LazyList(_fetched_once("__lowstate__", [])))
    outer_retcode = session.context.get("retcode", 0)
    with session.with_variables(variables):
        function = session.find(kind, name, request["route"]).function
        if request["optional"] and _takes_any_keyword(function):
            kwargs = {**request["optional"], **kwargs}
        session.context["retcode"] = 0
        try:
            value = _returned(_invoke(function, name, request["args"], kwargs), name, function)
            retcode = session.context.get("retcode") or 0
        finally:
            session.context["retcode"] = outer_retcode
    is_valid = isinstance(retcode, int) and abs(retcode) < 1 << 31
    return message(value=value, retcode=b"%d" % (retcode if is_valid else 1))


def _invoke(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        raise Refused(f"invalid arguments to {name}: {error}", function) from None


def describe(session: Session, request: Message) -> bytes:
    from brine_worker import signatures

    kind, name = request["kind"], request["name"]
    found = session.find(kind, name, request["route"])
    return _reply(signatures.describe(session, kind, name, found))


def describe_declared(session: Session, request: Message) -> bytes:
    from brine_worker import signatures

    kind, name = request["kind"], request["name"]
    try:
        return describe(session, request)
    except Absent as absent:
        is_salts = session.has_salt and not request["route"]["is_builtin"]
        declared = session.salt_loader().declared(kind, name) if is_salts else None
        if declared is None:
            raise
        function = signatures.describe(session, kind, name, Found(declared, None))
        return _reply({**function, "unavailable": absent.reason or "its module does not load"})


def load(session: Session, request: Message) -> bytes:
    error = session.module(request["kind"], request["path"]).error
    if error:
        raise error
    return _reply(None)


def list_custom(session: Session, request: Message) -> bytes:
    from brine_worker import signatures

    kind = request["kind"]
    module = session.module(kind, request["path"])
    return _reply(
        signatures.describe(session, kind, f"{prefix}.{name}", Found(function, module))
        for prefix in module.names
        for name, function in module.functions.items()
    )


def list_salt(session: Session, request: Message) -> bytes:
    from brine_worker import signatures

    kind, described = request["kind"], []
    for name in list(session.salt_loader().names(kind, request["module"])):
        try:
            found = Found(session.salt_loader().find(kind, name), None)
        except Absent:
            continue
        described.append(signatures.describe(session, kind, name, found))
    return _reply(described)


def grains(session: Session, request: Message) -> bytes:
    """Runs the functions of one module. `earlier` has the grains of the modules before it."""
    module = session.module("grains", request["path"])
    if module.error:
        raise module.error
    found, failures = request["earlier"], []
    for name, function in module.functions.items():
        try:
            code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
            wanted = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
            kwargs: dict[str, Any] = {"proxy": None} if "proxy" in wanted else {}
            if "grains" in wanted:
                kwargs["grains"] = {**host.grains(), **found}
            value = _invoke(function, name, (), kwargs)
            if isinstance(value, Mapping):
                value = values.decode(bytes(_returned(value, name, function)))
                if host.opts().get("grains_deep_merge"):
                    value = _merged(found, value)
                found.update(value)
        except BaseException as error:
            failures.append(errors.describe(error, session.root))
    return _reply({"values": found, "failures": failures})


def _merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `new`, each merged into the map that `old` has under its key."""
    return {
        key: {**old[key], **_merged(old[key], value)}
        if isinstance(value, dict) and isinstance(old.get(key), dict)
        else value
        for key, value in new.items()
    }


def render(session: Session, request: Message) -> bytes:
    """Runs a `#!py` file."""
    path, source, variables = request["path"], request["source"], request["variables"]
    given = session.dunders("modules")
    for name in ("salt", "grains", "pillar", "opts"):
        is_given = name != "salt" and name in variables
        given[name] = given[f"__{name}__"] = variables[name] if is_given else given[f"__{name}__"]
    given["__env__"] = variables.get("saltenv", "base")
    given["__sls__"] = variables.get("sls", "")
    given = {**variables, **given}
    # Tracebacks take their lines from here. An entry without a time is never checked on disk.
    linecache.cache[path] = (len(source), None, [it + "\n" for it in source.split("\n")], path)
    scope = {"__name__": os.path.basename(path).partition(".")[0], "__file__": path, **given}
    exec(compile(source, path, "exec", dont_inherit=True), scope)
    # As in Salt, these replace the file's own globals, such as the `salt` of `import salt.utils`.
    run = scope.get("run")
    # Salt has a template's `context` only as a map, so its keys must not replace any.
    context = variables.get("context")
    own = context if isinstance(context, dict) else {}
    scope.update({name: it for name, it in given.items() if name not in own})
    if not callable(run):
        raise Refused(f"{path} has no function run(), which the py renderer calls")
    return message(value=_returned(_invoke(run, "run", (), {}), "run()", run))


def index(session: Session, request: Message) -> bytes:
    from brine_worker.index import summarise

    summaries = {}
    for path in request["paths"]:
        with open(os.path.join(session.root or "", path), "rb") as file:
            summaries[path] = summarise(file.read())
    return _reply(summaries)


HANDLERS = {
    handler.__name__: handler
    for handler in (
        call,
        describe,
        describe_declared,
        load,
        list_custom,
        list_salt,
        grains,
        render,
    )
}
