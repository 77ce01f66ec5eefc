"""Registries of what a config can name, and the loading of plugin files into them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from actbench.errors import InputError, unknown
from actbench.usercode import execute

T = TypeVar("T")

_registries: list["Registry[Any]"] = []
_loading: list[Path] = []
_definitions = itertools.count()
_from_files: dict[tuple[str, str], tuple["Registry[Any]", Path]] = {}


class Registry(Mapping[str, T], Generic[T]):
    """Named things of one kind: the built-in ones, which stay, and users' own, which can be defined again."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.builtin: dict[str, T] = {}
        self.own: dict[str, T] = {}
        _registries.append(self)

    def __getitem__(self, name: str) -> T:
        return self.own[name] if name in self.own else self.builtin[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.builtin | self.own)

    def __len__(self) -> int:
        return len(self.builtin | self.own)

    def find(self, name: str) -> T:
        """The entry, or an error that suggests the nearest name."""
        if name not in self:
            raise unknown(self.kind, name, self)
        return self[name]

    def add_own(self, name: str, entry: T) -> None:
        """Register a user's entry.

        It hides a built-in of the same name, so that a new built-in never breaks a config that already used its name.
        """
        if not name.isidentifier():
            raise InputError(f"{name!r} cannot name a {self.kind} in a config. Define it with `def`.")
        if _loading:
            _, first_file = _from_files.setdefault((self.kind, name), (self, _loading[-1]))
            if first_file != _loading[-1]:
                raise InputError(f"the {self.kind} {name!r} is already defined in {first_file}")
        self.own[name] = entry
        next(_definitions)


def own_names() -> set[str]:
    """The names that users have registered, of every kind."""
    return {name for registry in _registries for name in registry.own}


def watching_definitions() -> Callable[[], bool]:
    """Return a function that says, when it is first called, whether a user has registered anything since."""
    start = next(_definitions)
    return lambda: next(_definitions) > start + 1


def load_plugins(paths: Iterable[Path]) -> None:
    """Run these plugin files. What they register replaces all that earlier calls registered."""
    while _from_files:
        (_, name), (registry, _) = _from_files.popitem()
        registry.own.pop(name, None)
    for path in paths:
        _loading.append(path)
        try:
            execute(path, "plugin")
        finally:
            _loading.pop()
