"""Which of Salt's files may provide a name, known without importing Salt or those files.

Salt's loader finds a virtual name such as `pkg` by importing one file after another, so a wrong
name makes it import them all. The files are scanned with regular expressions, since parsing them
takes seconds. The scan may claim too much for a file, which costs one import.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import logging
import os
import re
import sys
from pathlib import Path
from typing import Any, Iterator, NamedTuple

log = logging.getLogger(__name__)

_ANY = "*"
_STRING = re.compile(r"""["']([\w-]+)["']""")
_VIRTUAL_NAME = re.compile(r"__virtualname__ *(?::[^=\n]*)?=(?!=) *(.*)")
_VIRTUAL_ALIASES = re.compile(r"__virtual_aliases__ *= *[(\[]([^)\]]*)")
_VIRTUAL_BODY = re.compile(r"def __virtual__\(.*\n((?:[ \t].*\n|\n)*)")
_FUNCTION_ALIASES = re.compile(r"__func_alias__ *= *(?:\{([^}]*)|(\w))")
_DEFINED = re.compile(r"def +([a-zA-Z]\w*)")
_ASSIGNED = re.compile(r"\n(?:([a-zA-Z]\w*) *=| +global +([\w, ]+))")
_IMPORTED = re.compile(r"from [\w.]+ import (\([^)]*|.*)")
_COMPUTES_FUNCTIONS = ("globals()[", "setattr(sys.modules", "globals().update(")


class File(NamedTuple):
    """One of Salt's modules, with the module and function names that it may provide."""

    path: str
    modules: list[str]
    functions: list[str]

    @property
    def stem(self) -> str:
        return Path(self.path).stem


class Index:
    """The files of one kind, such as `states`. It is cached until the installation changes."""

    def __init__(self, kind: str, directory: Path) -> None:
        interpreter = hashlib.sha256(os.fsencode(sys.executable)).hexdigest()[:16]
        cache = directory / f"index-{interpreter}-{kind}.json"
        stored = _read(cache)
        if stored is None:
            directories = _directories(kind)
            # The stamp comes first, so that a change during the scan invalidates its result.
            stored = {"directories": directories, "stamp": _stamp(directories)}
            stored["files"] = _scan_all(kind, directories)
            _write(cache, stored)
        self.directories: list[str] = stored["directories"]
        self.files = [File(*file) for file in stored["files"]]

    def of_module(self, module: str) -> list[File]:
        """The files that may provide a module, in the order in which Salt tries them."""
        files = [file for file in self.files if module in file.modules or _ANY in file.modules]
        return sorted(files, key=lambda file: (file.stem != module, module not in file.stem))

    def of_function(self, name: str) -> list[File]:
        """The files that may provide `module.function`."""
        module, _, function = name.partition(".")
        files = self.of_module(module)
        return [file for file in files if function in file.functions or _ANY in file.functions]


def _read(cache: Path) -> dict[str, Any] | None:
    try:
        stored: dict[str, Any] = json.loads(cache.read_bytes())
        return stored if stored["stamp"] == _stamp(stored["directories"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write(cache: Path, stored: dict[str, Any]) -> None:
    partial = cache.with_suffix(f".{os.getpid()}")
    try:
        cache.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.write_text(json.dumps(stored), encoding="ascii")
        partial.replace(cache)
    except OSError as error:
        log.warning("cannot cache the index of Salt's modules: %s", error)


def _stamp(directories: list[str]) -> str:
    """Changes when a package is installed or removed, or a module or this scanner is edited."""
    sites = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    sites += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    digest = hashlib.sha256(os.fsencode(__file__))
    for path in [*sites, *(file for directory in directories for file in _sources(directory))]:
        try:
            status = os.stat(path)
        except OSError:
            continue
        digest.update(os.fsencode(f"{path} {status.st_ctime_ns} {status.st_size}\n"))
    return digest.hexdigest()


def _directories(kind: str) -> list[str]:
    """Where modules of this kind are. Those of extensions come first, and so win."""
    directories = []
    # Salt gives `__utils__` nothing from extensions.
    for entry in _entry_points() if kind != "utils" else []:
        try:
            directories += _extension_directories(entry, kind)
        except Exception as error:
            log.warning("cannot load the Salt extension %s: %r", entry.name, error)
    return directories + _subdirectories("salt", kind)


def _entry_points() -> list[Any]:
    # This import takes longer than reading a cached index.
    from importlib import metadata

    entries = (entry for package in metadata.distributions() for entry in package.entry_points)
    return [entry for entry in entries if entry.group == "salt.loader"]


def _extension_directories(entry: Any, kind: str) -> list[str]:
    """An entry point names a package, or a function that returns directories."""
    if ":" not in entry.value:
        return _subdirectories(entry.value.strip(), kind)
    found = entry.load()()
    if isinstance(found, dict):
        return [str(path) for path in found.get(kind, [])]
    option = {"modules": "module_dirs", "runners": "runner_dirs"}.get(kind, f"{kind}_dirs")
    return [str(path) for path in found] if entry.name == option else []


def _subdirectories(package: str, kind: str) -> list[str]:
    spec = importlib.util.find_spec(package)
    roots = spec.submodule_search_locations if spec else None
    return [os.path.join(root, kind) for root in roots or []]


def _sources(directory: str) -> Iterator[str]:
    """The source of each public module or package in a directory."""
    for name in sorted(os.listdir(directory)) if os.path.isdir(directory) else []:
        if name.startswith("_"):
            continue
        if name.endswith(".py"):
            yield f"{directory}/{name}"
        elif os.path.isfile(f"{directory}/{name}/__init__.py"):
            yield f"{directory}/{name}/__init__.py"


def _scan_all(kind: str, directories: list[str]) -> list[File]:
    files: dict[str, File] = {}
    for directory in directories:
        for source in map(Path, _sources(directory)):
            path = source.parent if source.name == "__init__.py" else source
            if path.stem not in files:
                text = source.read_text(encoding="utf-8", errors="replace")
                functions = _function_names(text)
                if kind == "utils":
                    # `__utils__` also has the functions that a module imports.
                    functions += re.findall(r"\w+|\*", " ".join(_IMPORTED.findall(text)))
                modules = sorted({path.stem, *_virtual_names(text)})
                files[path.stem] = File(str(path), modules, functions)
    return list(files.values())


def _virtual_names(text: str) -> list[str]:
    names = []
    for value in _VIRTUAL_NAME.findall(text):
        names += _STRING.findall(value) or [_ANY]
    if not names:
        names = _STRING.findall("".join(_VIRTUAL_BODY.findall(text)))
    return names + _STRING.findall("".join(_VIRTUAL_ALIASES.findall(text)))


def _function_names(text: str) -> list[str]:
    if any(sign in text for sign in _COMPUTES_FUNCTIONS):
        return [_ANY]
    names = set(_DEFINED.findall(text))
    for assigned, declared in _ASSIGNED.findall(text):
        names.update([assigned] if assigned else declared.replace(",", " ").split())
    for aliases, computed in _FUNCTION_ALIASES.findall(text):
        names.update([_ANY] if computed else _STRING.findall(aliases))
    return sorted(names)
