"""Salt's loaders for one session, and the dunders that its modules get.

Modules are executed afresh for each session, so that nothing of one job is left for the next.
What they import stays loaded.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from typing import Any, Callable, Iterator

import salt.loader

from brine_worker import host
from brine_worker.errors import Absent, Refused
from brine_worker.functions import Functions
from brine_worker.lazy import LazyMap
from brine_worker.salt_loader import options, rules
from brine_worker.salt_loader.files import FileClient
from brine_worker.salt_loader.index import Index
from brine_worker.salt_loader.indexed import IndexedLoader
from brine_worker.salt_loader.strict_pillar import strict
from brine_worker.session import Session

Function = Callable[..., Any]


class _Dunders(dict):  # type: ignore[type-arg]
    """Holds a function for each dunder, so that one which is never read is never fetched."""

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(name)()


class Runtime:
    def __init__(self, session: Session, index: Callable[[str], Index]) -> None:
        options.create_directories()
        self._session = session
        self._index = index
        self._loaders: dict[str, IndexedLoader] = {}
        self._routes: dict[tuple[str, str], dict[str, Any]] = {}
        self._opts: dict[str, Any] = {}
        self._defaults = options.defaults()
        self._calls_running = 0
        self._read_options()

        def functions(kind: str) -> Callable[[], Functions]:
            mapping = Functions(
                functools.partial(self._resolve, kind), lambda: session.functions(kind)
            )
            return lambda: mapping

        self._dunders = _Dunders(
            __salt__=functions("modules"),
            __states__=functions("states"),
            __utils__=functions("utils"),
            __context__=lambda: session.context,
            __grains__=host.grains,
            __pillar__=host.pillar,
            __opts__=lambda: self._opts,
            __proxy__=dict,
            __file_client__=lambda: FileClient(self._opts),
            __serializers__=functools.lru_cache(1)(lambda: salt.loader.serializers(self._opts)),
        )

    def loader(self, kind: str) -> IndexedLoader:
        if kind not in self._loaders:
            self._loaders[kind] = IndexedLoader(kind, self._index(kind), self._opts, self._dunders)
        return self._loaders[kind]

    def find(self, kind: str, name: str) -> Function:
        """Salt's function, for Brine or for custom code to call."""
        for loader in self._loaders.values() if not self._calls_running else ():
            loader.forget_failures()
        with self._entered():
            function = self._salts(kind, name)

        @functools.wraps(function.func)  # type: ignore[attr-defined]
        def call(*args: Any, **kwargs: Any) -> Any:
            loader = self.loader(kind)
            outer, loader.inject_globals = loader.inject_globals, self._session.variables
            try:
                with self._entered():
                    return function(*args, **kwargs)
            except TypeError:
                _check_arguments(name, call, args, kwargs)
                raise
            finally:
                loader.inject_globals = outer

        return strict(name, call) if kind == "pillar" else call

    def names(self, kind: str, module: str | None) -> list[str]:
        with self._entered():
            return self.loader(kind).names(module)

    def close(self) -> None:
        if self._calls_running:
            return
        # Salt's caches may still refer to a module, and so to these.
        self._opts.clear()
        self._dunders.clear()
        for name in [it for it in sys.modules if it.startswith("salt.loaded.")]:
            del sys.modules[name]

    def _read_options(self) -> None:
        fresh = options.merged(self._defaults, LazyMap(host.pillar))
        self._opts.clear()
        self._opts.update(fresh)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        """Gives Salt's modules the current options, or within another call only its `test`."""
        if not self._calls_running:
            self._read_options()
        self._calls_running += 1
        try:
            with _test_mode(self._opts, host.opts()):
                yield
        finally:
            self._calls_running -= 1

    def _salts(self, kind: str, name: str) -> Function:
        if not self._index(kind).of_function(name):
            raise Absent(None)
        refusal = rules.refusal(kind, name)
        if refusal or name not in self.loader(kind):
            raise Absent(refusal or self.loader(kind).reason(name))
        function: Function = self.loader(kind)[name]
        return function

    def _resolve(self, kind: str, name: str) -> Function:
        """What Salt's modules get for a name: the tree's function, else Brine's, else Salt's."""
        if (kind, name) not in self._routes:
            self._routes[kind, name] = host.ask("route", kind=kind, name=name)
        route = self._routes[kind, name]
        try:
            # For a built-in name, the session looks only at the tree.
            custom = self._session.find(kind, name, {**route, "is_builtin": True})
        except Absent:
            if route["is_disabled"]:
                raise
        else:
            return self._with_test_mode(custom.function)
        if (kind, name) == ("modules", "state.single") and "__low__" in self._session.variables:
            return self._apply_single
        if route["is_builtin"] and not rules.prefers_salt(kind, name):
            return self._brines(kind, name)
        try:
            return self._salts(kind, name)
        except Absent:
            if route["is_builtin"]:
                return self._brines(kind, name)
            raise

    def _apply_single(self, fun: str, name: str, test: object = None, **kwargs: Any) -> Any:
        """`state.single` for a state, such as x509's. Brine starts no run within a run."""
        for option in ("concurrent", "queue"):
            kwargs.pop(option, None)
        with _test_mode(self._opts, {"test": self._opts["test"] if test is None else test}):
            result = self._resolve("states", fun)(name=name, **kwargs)
        module, _, function = fun.partition(".")
        return {f"{module}_|-{name}_|-{name}_|-{function}": {**result, "__id__": name}}

    def _brines(self, kind: str, name: str) -> Function:
        """Brine's function. Salt's takes over if that refuses the arguments, so has done nothing."""
        builtin = self._with_test_mode(host.call_state if kind == "states" else host.call)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return builtin(name, args, kwargs)
            except Exception as error:
                # The error may also be that of a function which this one called.
                if not host.is_argument_error(error) or name not in str(error):
                    raise
                try:
                    function = self._salts(kind, name)
                except Absent:
                    raise error from None
            return function(*args, **kwargs)

        return call

    def _with_test_mode(self, function: Function) -> Function:
        """One of Salt's states may set `test`, to ask another what it would do."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with _test_mode(host.opts(), self._opts):
                return function(*args, **kwargs)

        return call


def _check_arguments(name: str, function: Function, args: Any, kwargs: Any) -> None:
    """Reports arguments that do not fit without a traceback through Salt's loader."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise Refused(f"invalid arguments to {name}: {error}") from None


@contextlib.contextmanager
def _test_mode(opts: dict[str, Any], source: dict[str, Any]) -> Iterator[None]:
    outer, opts["test"] = opts.get("test", False), bool(source.get("test"))
    try:
        yield
    finally:
        opts["test"] = outer
