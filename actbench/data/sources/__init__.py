"""Data sources. Each module here registers its own with `@source`, and imports heavy libraries where it uses them."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from actbench.data.dataset import Dataset
from actbench.data.request import Request
from actbench.errors import InputError, unknown

SUPERVISED = ("classification", "binary", "regression")


Load = Callable[[Request], Dataset]


@dataclass(frozen=True)
class Loader:
    load: Load
    tasks: tuple[str, ...]
    keys: tuple[str, ...]
    """The `data` keys that it reads, beyond those that every source does."""
    prepare: Callable[[Request], None] | None


_SOURCES: dict[str, Loader] = {}


def source(
    *names: str,
    tasks: tuple[str, ...] = SUPERVISED,
    keys: tuple[str, ...] = (),
    prepare: Callable[[Request], None] | None = None,
) -> Callable[[Load], Load]:
    """Register a loader under names (`digits`), prefixes (`tfds:`) or file suffixes (`.npz`)."""

    def register(load: Load) -> Load:
        _SOURCES.update(dict.fromkeys(names, Loader(load, tasks, keys, prepare)))
        return load

    return register


def all_sources() -> dict[str, Loader]:
    """Every source, by its name, prefix or suffix."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return dict(sorted(_SOURCES.items()))


def find_source(request: Request) -> Loader:
    sources, name = all_sources(), request.settings.source
    prefix = "".join(name.partition(":")[:2])
    if prefix in sources and not name.startswith("."):
        return sources[prefix]
    suffix = Path(name).suffix.lower()
    if suffix in sources:
        if not request.path.is_file():
            raise InputError(f"data.source: there is no file {request.path}. Paths are relative to the config file.")
        return sources[suffix]
    if suffix or "/" in name:
        readable = ", ".join(key for key in sources if key.startswith("."))
        raise InputError(f"data.source: cannot read {name}. The file types are {readable}.")
    raise unknown("data.source", name, (key.replace(":", ":NAME") for key in sources if not key.startswith(".")))
