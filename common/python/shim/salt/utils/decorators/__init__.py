"""Decorators for the functions of a custom module."""

from __future__ import annotations

import sys
from functools import wraps
from typing import Any, Callable

from salt.exceptions import SaltInvocationError

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]


def depends(*dependencies: Any, **options: Any) -> Decorator:
    """Leaves the function out of its module, or puts `fallback_function` in its place, unless each
    dependency holds: True, a name that the module has set, or with `retcode` or `nonzero_retcode`
    a command."""
    names = sys._getframe(1).f_globals

    def decorate(function: Function) -> Function:
        unmet = [it for it in dependencies if not _holds(it, names, options)]
        if not unmet:
            return function
        fallback: Function | None = options.get("fallback_function")
        if fallback:
            return fallback
        vars(function)["__brine_absent__"] = f"its dependency {unmet[0]!r} is not met"
        return function

    return decorate


Depends = depends


def _holds(dependency: Any, names: dict[str, Any], options: dict[str, Any]) -> bool:
    if "retcode" in options:
        return bool(_exit_code(dependency) == options["retcode"])
    if "nonzero_retcode" in options:
        return bool(_exit_code(dependency)) == bool(options["nonzero_retcode"])
    found = names.get(dependency)
    if found and "version" in options:
        from salt.utils.versions import compare

        return compare(getattr(found, "__version__", None), ">=", options["version"])
    return dependency is True or bool(found)


def _exit_code(command: Any) -> int:
    from subprocess import DEVNULL, call

    from salt.utils.args import shlex_split

    try:
        return call(shlex_split(command), stdout=DEVNULL, stderr=DEVNULL)
    except OSError:
        return -1


def memoize(func: Function) -> Function:
    """Keeps results by the text of the arguments, which so need not be hashable."""
    results: dict[object, Any] = {}

    @wraps(func)
    def remembering(*args: Any, **kwargs: Any) -> Any:
        key = tuple(map(str, args)), frozenset(zip(kwargs, map(str, kwargs.values())))
        if key not in results:
            results[key] = func(*args, **kwargs)
        return results[key]

    return remembering


def _before(prepare: Callable[[Function, Any, dict[str, Any]], object]) -> Decorator:
    """`prepare` may refuse a call or change its keywords."""

    def decorate(function: Function) -> Function:
        @wraps(function)
        def prepared(*args: Any, **kwargs: Any) -> Any:
            prepare(function, args, kwargs)
            return function(*args, **kwargs)

        return prepared

    return decorate


def ignores_kwargs(*kwarg_names: str) -> Decorator:
    return _before(lambda _, __, kwargs: [kwargs.pop(name, None) for name in kwarg_names])


def _one_of(names: tuple[str, ...], is_required: bool) -> Decorator:
    def check(function: Function, args: Any, kwargs: dict[str, Any]) -> None:
        given = {**dict(zip(function.__code__.co_varnames, args)), **kwargs}
        if not is_required <= sum(bool(given.get(name)) for name in names) <= 1:
            amount = "exactly" if is_required else "at most"
            raise SaltInvocationError(f"give {amount} one of {', '.join(names)}")

    return _before(check)


def require_one_of(*kwarg_names: str) -> Decorator:
    return _one_of(kwarg_names, is_required=True)


def allow_one_of(*kwarg_names: str) -> Decorator:
    return _one_of(kwarg_names, is_required=False)
