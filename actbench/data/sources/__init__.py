"""Data sources. Each module here registers its own with `@source`, and imports heavy libraries where it uses them."""

import importlib
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from actbench.data.dataset import Dataset
from actbench.data.own import OWN_SOURCES, load_own
from actbench.data.request import COMPRESSIONS, Request, refuse_folder, refuse_other_format
from actbench.data.tokens.files import is_token_source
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
    if OWN_SOURCES.is_named_by(name):
        return Loader(load_own, SUPERVISED, ("scale", "layout"), None)
    prefix = "".join(name.partition(":")[:2])
    if prefix in sources and not name.startswith("."):
        return sources[prefix]
    if is_token_source(request):
        return sources[".bin"]
    suffix = request.suffix
    if suffix in sources:
        refuse_folder(name, request.path)
        if not request.path.is_file():
            raise InputError(f"data.source: there is no file {request.path}. Paths are relative to the config file.")
        return sources[suffix]
    if call := re.fullmatch(r"(\w+) *\(.*\)", name, re.DOTALL):
        if call[1] in sources:
            raise InputError(f"data.source: {call[1]} takes no arguments")
        name = call[1]
    else:
        refuse_folder(name, request.path)
        refuse_folder(name, Path(name))  # A name typed in a shell may be relative to the current folder.
        refuse_other_format(name, suffix)
        if suffix or "/" in name:
            readable = ", ".join(key for key in sources if key.startswith(".") and not key.endswith((*COMPRESSIONS,)))
            raise InputError(
                f"data.source: cannot read {name}. The file types are {readable}. "
                f"CSV, TSV, JSON Lines and text may be compressed ({', '.join(COMPRESSIONS)})."
            )
    names = [key.replace(":", ":NAME") for key in sources if not key.startswith(".")]
    raise unknown("data.source", name, [*names, *OWN_SOURCES])
