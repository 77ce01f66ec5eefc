"""Running a user's Python file, a config or a plugin, so that its faults read as bad input."""

import contextlib
import functools
import hashlib
import importlib
import linecache
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from actbench.errors import InputError, brief

_INSTALLED = [
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parent),
]
_imported_by_files: set[str] = set()
_caches: list[Any] = []
F = TypeVar("F", bound=Callable[..., Any])


def remembered(function: F) -> F:
    """Cache a function whose results come from a user's code, until `forget_results` is called."""
    _caches.append(functools.lru_cache(maxsize=1024)(function))
    return _caches[-1]


def forget_results() -> None:
    for cache in _caches:
        cache.cache_clear()


def own_file(module: ModuleType | None) -> Path | None:
    """The module's source file if it is the user's own, and None if it belongs to an installed library."""
    name = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(name, str) or not name.endswith(".py"):
        return None
    return None if any(Path(name).is_relative_to(folder) for folder in _INSTALLED) else Path(name)


def execute(path: Path, role: str) -> ModuleType:
    """Run the file as it is on disk now. It may import its neighbours, and they are read afresh too."""
    if not path.is_file():
        raise InputError(f"{role} {path}: no such file")
    location = path.resolve()
    module = ModuleType(f"actbench_{role}_{hashlib.sha256(bytes(location)).hexdigest()[:8]}")
    module.__file__ = str(location)
    sys.modules[module.__name__] = module
    while _imported_by_files:
        sys.modules.pop(_imported_by_files.pop(), None)
    importlib.invalidate_caches()
    before = set(sys.modules)
    try:
        with blamed_on(path, role):
            linecache.cache.pop(module.__file__, None)
            exec(compile(location.read_bytes(), module.__file__, "exec"), module.__dict__)
    finally:
        _imported_by_files.update(name for name in set(sys.modules) - before if own_file(sys.modules[name]))
    return module


@contextlib.contextmanager
def blamed_on(path: Path, role: str) -> Iterator[None]:
    """Run code of this file. What it prints goes to standard error, and what it raises names its line."""
    location = path.resolve()
    sys.path.insert(0, str(location.parent))
    # Bytecode is matched to its source by whole seconds, so a quick edit of a neighbour could go unnoticed.
    skipped_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        raise InputError(f"{role} {path}{at_line(str(location), error)}: {_cause(error)}") from error
    finally:
        sys.dont_write_bytecode = skipped_bytecode
        sys.path.remove(str(location.parent))


def at_line(file: str, error: BaseException | None) -> str:
    """The text ", line N" for the innermost line of this file that the error passed through, or "" if there is none."""
    frames = traceback.extract_tb(error.__traceback__) if error else []
    return next((f", line {frame.lineno}" for frame in reversed(frames) if frame.filename == file), "")


def _cause(error: BaseException) -> str:
    # ml_collections buries the key and its suggestion in a listing of the whole config.
    refusal = error.args[0] if isinstance(error, AttributeError) and error.args else error
    text = str(refusal.args[0]) if isinstance(refusal, KeyError) and refusal.args else ""
    if match := re.match(r"""Key "(.*?)" does not exist|'(.*?)'\nDid you mean""", text):
        hint = re.search(r'Did you mean "(.*?)"', text)
        return f"unknown config key {match[1] or match[2]!r}." + (f" Did you mean {hint[1]!r}?" if hint else "")
    return str(error) if isinstance(error, InputError) else brief(error)
