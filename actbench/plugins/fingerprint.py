"""A digest of the source that a user's plugin depends on."""

import ast
import functools
import hashlib
import importlib.util
import inspect
import linecache
import marshal
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from actbench.usercode import own_file

_DECORATORS = ("activation", "model")
_LATER_DECORATORS = ("optimizer", "loss", "metric", "source")
"""These count only where they come from actbench. A released file may have its own, and must keep its digest."""


@dataclass(frozen=True)
class Source:
    """The file that registered something, as it read at that moment."""

    file: str
    text: str
    line: int
    bytecode: bytes

    @functools.cached_property
    def digest(self) -> str:
        """Changes with any edit that could change the registered function.

        It covers the whole file and the user's own modules that it imports, except for functions that the registered
        one never reaches. So editing one activation leaves the others of its file alone.
        """
        if not self.text:
            return hashlib.sha256(self.bytecode).hexdigest()[:16]
        statements = _reachable(ast.parse(self.text).body, self.line)
        lines = self.text.split("\n")
        parts = ["\n".join(lines[_first_line(node) - 1 : node.end_lineno]) for node in statements]
        imported = sorted(_imported_texts(statements, Path(self.file).parent, "", set()))
        return hashlib.sha256("\n".join(parts + imported).encode()).hexdigest()[:16]


def calling_source() -> Source:
    """The source of the nearest caller outside actbench."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "actbench":
        frame = frame.f_back
    file = frame.f_code.co_filename
    linecache.checkcache(file)
    return Source(file, "".join(linecache.getlines(file)), frame.f_lineno, marshal.dumps(frame.f_code))


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _reachable(body: list[ast.stmt], line: int) -> list[ast.stmt]:
    """The statements of a file, less the plain or registered functions that nothing kept refers to."""
    later = set(_later_decorators(body))

    def registers(decorator: ast.expr) -> bool:
        name = ast.unparse(decorator).partition("(")[0]
        return name in later or name.rpartition(".")[2] in _DECORATORS

    optional = {
        node: node.name
        for node in body
        if isinstance(node, ast.FunctionDef)
        and not _first_line(node) <= line <= (node.end_lineno or line)
        and all(map(registers, node.decorator_list))
    }
    while True:
        kept = [node for node in body if node not in optional]
        names = {part.id for node in kept for part in ast.walk(node) if isinstance(part, ast.Name)}
        if names & {"globals", "eval", "vars"}:
            return body
        if names.isdisjoint(optional.values()):
            return kept
        optional = {node: name for node, name in optional.items() if name not in names}


def _later_decorators(body: list[ast.stmt]) -> Iterator[str]:
    """The spellings of `_LATER_DECORATORS` under this file's imports."""
    for node in body:
        if isinstance(node, ast.Import):
            packages = [alias.asname or alias.name for alias in node.names if alias.name == "actbench"]
            yield from (f"{package}.{name}" for package in packages for name in _LATER_DECORATORS)
        elif isinstance(node, ast.ImportFrom) and node.module == "actbench":
            yield from (alias.asname or alias.name for alias in node.names if alias.name in _LATER_DECORATORS)


def _imported_texts(statements: Iterable[ast.stmt], folder: Path, package: str, seen: set[Path]) -> Iterator[str]:
    for name in _imported_names(statements, package):
        neighbour = folder / f"{name}.py"
        module = sys.modules.get(name)
        file = own_file(module) or (neighbour if module is None and neighbour.is_file() else None)
        if file and file not in seen:
            seen.add(file)
            text = importlib.util.decode_source(file.read_bytes())
            yield text
            yield from _imported_texts(ast.parse(text).body, folder, getattr(module, "__package__", ""), seen)


def _imported_names(statements: Iterable[ast.stmt], package: str) -> Iterator[str]:
    for node in (part for statement in statements for part in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
