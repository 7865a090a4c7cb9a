"""Salt's loader, restricted to the files that the index names."""

from __future__ import annotations

import sys
from typing import Any, Iterator

import salt.loader.lazy

from brine_worker.salt_loader.index import File, Index


class IndexedLoader(salt.loader.lazy.LazyLoader):  # type: ignore[misc]
    """The modules of one kind. All of them share one `__opts__`, so they agree on `test`."""

    def __init__(self, kind: str, index: Index, opts: dict[str, Any], pack: dict[str, Any]) -> None:
        self._index = index
        self._loaded_well: set[str] = set()
        super().__init__(
            index.directories,
            opts,
            tag="module" if kind == "modules" else kind,
            # The tree's modules are under `ext`, and one of the same name would be overwritten.
            mod_type_check=lambda path: "int",
            _only_pack_properly_namespaced_functions=kind != "utils",
        )
        # The base class would copy the one, and read every value of the other.
        self.opts, self.pack = opts, pack

    def reason(self, name: str) -> str | None:
        """Why the files that may provide a function did not load, if they said so."""
        reasons = (self.missing_modules.get(file.stem) for file in self._index.of_function(name))
        return "; ".join(dict.fromkeys(str(reason) for reason in reasons if reason)) or None

    def refused(self, name: str) -> list[File]:
        """The files that may provide a function, and did not load."""
        return [it for it in self._index.of_function(name) if it.stem not in self._loaded_well]

    def names(self, module: str | None) -> list[str]:
        """Loads one module, or all, and returns the names of the functions."""
        self._load_files(self._index.of_module(module) if module else self._index.files)
        return [name for name in self._dict if module in (None, name.partition(".")[0])]

    def forget_failures(self) -> None:
        """Lets `__virtual__` decide again, since a state may have installed what it looks for."""
        self.loaded_files = set(self._loaded_well)
        self.missing_modules.clear()

    def _refresh_file_mapping(self) -> None:
        self.suffix_map[""] = ("", "", salt.loader.lazy.MODULE_KIND_PKG_DIRECTORY)
        self.file_mapping = {
            file.stem: (file.path, ".py" if file.path.endswith(".py") else "", 0)
            for file in self._index.files
        }

    def _iter_files(self, mod_name: str) -> Iterator[str]:
        return (file.stem for file in self._index.of_module(mod_name))

    def _load(self, key: str) -> bool:
        self._load_files(self._index.of_function(key), until=key)
        return key in self._dict

    def _load_files(self, files: list[File], until: str | None = None) -> None:
        with self._lock:
            for file in files:
                if until in self._dict:
                    return
                if file.stem in self.loaded_files:
                    continue
                if self._load_module(file.stem):
                    self._loaded_well.add(file.stem)
                    name = f"{self.loaded_base_name}.int.{self.tag}.{file.stem}"
                    _share_options(sys.modules[name], self.opts)


def _share_options(module: Any, opts: dict[str, Any]) -> None:
    """Replaces a module's copy of the options, unless it has defaults of its own in it."""
    if not getattr(module, "__orig_opts__", True):
        module.__opts__ = opts
