"""This module runs users' files, keeps the registries of what a config can name, and takes digests of users' source.

`load_plugins` runs a file, whose decorators add entries to a `Registry`. Each entry keeps its `Source`, and the digest
of that goes into run IDs. `FunctionRegistry.bind` then reads a config's `name(argument=value)`.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import linecache
import marshal
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from actbench.errors import InputError, brief, unknown
from actbench.specs import Spec, parse_spec

_DECORATORS = ("activation", "model", "optimizer", "loss", "metric", "source")
"""The decorators that only register a function, and so cannot affect the other functions of its file."""
_INSTALLED = [
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parent),
]
"""The folders of installed libraries. Code anywhere else is the user's own."""
_imported_by_files: set[str] = set()
_caches: list[Any] = []
F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_registries: list["Registry[Any]"] = []
_loading: list[Path] = []
_definitions: list["Definition"] = []
_from_files: dict[tuple[str, str], tuple["Registry[Any]", Path]] = {}
"""The registry and the plugin file of each entry that `load_plugins` registered, by its kind and name."""


def remembered(function: F) -> F:
    """Cache a function whose results come from a user's code, until `forget_results` is called."""
    _caches.append(functools.lru_cache(maxsize=1024)(function))
    return _caches[-1]


def forget_results() -> None:
    """Clear the cache of every function that is `remembered`."""
    for cache in _caches:
        cache.cache_clear()


def own_file(module: ModuleType | None) -> Path | None:
    """Return the module's source file if it is the user's own, and None if it belongs to an installed library."""
    name = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(name, str) or not name.endswith(".py"):
        return None
    path = Path(name)
    # An environment may also see the packages of another, through a .pth file or PYTHONPATH.
    is_installed = {"site-packages", "dist-packages"} & set(path.parts) or any(map(path.is_relative_to, _INSTALLED))
    return None if is_installed else path


def execute(path: Path, role: str, package: str | None = None) -> ModuleType:
    """Run a user's file as it is on disk now, and return its module. `role` is what messages call the file.

    The file may import its neighbours, and those are read afresh too. Its relative imports start from `package`.
    """
    if not path.is_file():
        raise InputError(f"{role} {path}: no such file")
    location = path.resolve()
    module = ModuleType(f"actbench_{role}_{hashlib.sha256(bytes(location)).hexdigest()[:8]}")
    module.__file__, module.__package__ = str(location), package
    sys.modules[module.__name__] = module
    with importing_afresh(), blamed_on(path, role):
        linecache.cache.pop(module.__file__, None)
        exec(compile(location.read_bytes(), module.__file__, "exec"), module.__dict__)
    return module


@contextlib.contextmanager
def importing_afresh() -> Iterator[None]:
    """Forget the user's own modules that the last such context imported, so that they are read from disk again."""
    while _imported_by_files:
        sys.modules.pop(_imported_by_files.pop(), None)
    importlib.invalidate_caches()
    before = set(sys.modules)
    try:
        yield
    finally:
        new = set(sys.modules) - before
        own = [name for name in new if own_file(sys.modules[name])]
        # A package without an __init__.py has no file, and would keep its old modules as attributes.
        _imported_by_files.update(name for name in new if any(f"{each}.".startswith(f"{name}.") for each in own))


def own_files_read() -> list[Path]:
    """Return the files of the user's own modules that the last `importing_afresh` imported."""
    return sorted(filter(None, (own_file(sys.modules.get(name)) for name in _imported_by_files)))


@contextlib.contextmanager
def blamed_on(path: Path, role: str) -> Iterator[None]:
    """Send what a user's file prints to standard error, and turn what it raises into an InputError with its line."""
    try:
        with beside(path), contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        raise InputError(f"{role} {path}{at_line(str(path.resolve()), error)}: {_cause(error)}") from error


@contextlib.contextmanager
def beside(path: Path) -> Iterator[None]:
    """Let code import the neighbours of this file."""
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    # Bytecode is matched to its source by whole seconds, so a quick edit of a neighbour could go unnoticed.
    skipped_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = skipped_bytecode
        sys.path.remove(folder)


def at_line(file: str, error: BaseException | None) -> str:
    """Return ", line N" for the innermost line of this file that the error passed through, or "" if there is none."""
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


class Registry(Mapping[str, T]):
    """The named things of one kind. The built-in ones are fixed, and users' own hide them and can be defined again."""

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
        """Return the entry of this name, or raise an InputError that suggests the nearest name."""
        if name not in self:
            raise unknown(self.kind, name, self)
        return self[name]

    def add_own(self, name: str, entry: T, is_stored: bool = False) -> None:
        """Register a user's entry, which hides any built-in of its name. A new built-in therefore breaks no config.

        `is_stored` says that a study folder keeps the entry, and so need not run the file that registers it again.
        """
        if not name.isidentifier():
            raise InputError(f"{name!r} cannot name a {self.kind} in a config. Define it with `def`.")
        if _loading:
            _, first_file = _from_files.setdefault((self.kind, name), (self, _loading[-1]))
            if first_file != _loading[-1]:
                raise InputError(f"the {self.kind} {name!r} is already defined in {first_file}")
        self.own[name] = entry
        _definitions.append(Definition(self.kind, name, is_stored))


def own_names() -> set[str]:
    """Return the names that users have registered, of every kind."""
    return {name for registry in _registries for name in registry.own}


class Definition(NamedTuple):
    """One call of `Registry.add_own`."""

    kind: str
    name: str
    is_stored: bool


def watching_definitions() -> Callable[[], list[Definition]]:
    """Return a function that lists what users have registered since."""
    start = len(_definitions)
    return lambda: _definitions[start:]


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


@dataclass(frozen=True)
class Source:
    """The file that registered something, with the text that it had at that moment."""

    file: str
    text: str
    line: int
    """The line that made the registration."""
    bytecode: bytes
    """The registering code, which stands in for a text that cannot be read, as at an interactive prompt."""

    @functools.cached_property
    def digest(self) -> str:
        """A digest that changes with any edit that could change the registered function. Run IDs hash it.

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

    def refusal(self, subject: str, cause: str, error: BaseException | None = None) -> InputError:
        """Return an error that names the subject, this file, and the line of this file at which `error` was raised."""
        return InputError(f"{subject} ({self.file}{at_line(self.file, error)}) {cause}")


def calling_source() -> Source:
    """Return the source of the nearest caller outside actbench."""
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
    """Return a file's statements, less the plain or registered functions that the code at `line` cannot reach."""

    def registers(decorator: ast.expr) -> bool:
        return ast.unparse(decorator).partition("(")[0].rpartition(".")[2] in _DECORATORS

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


def _imported_texts(statements: Iterable[ast.stmt], folder: Path, package: str, seen: set[Path]) -> Iterator[str]:
    """Yield the text of each of the user's own modules that these statements import, directly or not."""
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


@dataclass(frozen=True, eq=False)
class Plugin:
    """A user's function as it was registered."""

    kind: str
    function: Callable[..., Any]
    inputs: tuple[str, ...]
    """The names of the first arguments, which actbench passes. A config sets the others."""
    source: Source
    declared: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of the function's decorator."""

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The named arguments that a config can set."""
        after_inputs = list(inspect.signature(self.function).parameters.values())[len(self.inputs) :]
        return {each.name: each for each in after_inputs if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}

    @property
    def takes_any_keyword(self) -> bool:
        return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(self.function).parameters.values())


@dataclass(frozen=True, eq=False)
class BoundPlugin:
    """A plugin with the arguments that a config gives it."""

    plugin: Plugin
    arguments: Mapping[str, Any]

    def __call__(self, *inputs: Any) -> Any:
        return self.plugin.function(*inputs, **self.arguments)

    @property
    def identity(self) -> dict[str, Any]:
        """The plugin's name, source digest and arguments as JSON, equal for every spelling. Run IDs hash it."""
        plugin = self.plugin
        defaults = {name: repr(parameter.default) for name, parameter in plugin.parameters.items()}
        changed = {name: repr(value) for name, value in self.arguments.items() if repr(value) != defaults.get(name)}
        return {"name": plugin.name, "version": plugin.source.digest, "arguments": changed, **plugin.declared}

    def refusal(self, cause: str, error: BaseException | None = None) -> InputError:
        """Return an error that names the plugin, its file, and the line of that file at which `error` was raised."""
        return self.plugin.source.refusal(f"the {self.plugin.kind} {self.plugin.name}", cause, error)

    @contextlib.contextmanager
    def blamed(self, failure: str = "raised") -> Iterator[None]:
        """Turn any exception into a refusal of the plugin. What the plugin prints goes to standard error."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except (Exception, SystemExit) as error:
            raise self.refusal(f"{failure} {brief(error)}", error) from error


class FunctionRegistry(Registry[Plugin]):
    """A registry of users' functions of one kind, which all take the same leading `inputs`."""

    def __init__(self, kind: str, *inputs: str) -> None:
        super().__init__(kind)
        self._inputs = inputs

    def register(self, function: Callable[..., Any] | None, **declared: Any) -> Any:
        """Register the function and return it. Without one, as in `@decorator()`, return the decorator."""
        if function is None:
            return lambda function: self.register(function, **declared)
        if not (callable(function) and hasattr(function, "__name__")):
            raise InputError(f"@actbench.{self.kind} goes above a def, and it was given {function!r}")
        try:
            inspect.signature(function).bind_partial(*self._inputs)
        except TypeError:
            raise InputError(
                f"the {self.kind} {function.__name__} must take {', '.join(self._inputs)} before its own arguments"
            ) from None
        self.add_own(function.__name__, Plugin(self.kind, function, self._inputs, calling_source(), declared))
        return function

    def is_named_by(self, text: str) -> bool:
        """Return whether the text is `name` or `name(...)` for a registered name."""
        name, bracket, _ = text.strip().partition("(")
        return name.strip() in self and (not bracket or text.rstrip().endswith(")"))

    def bind(self, text: str, settings: Mapping[str, Any] | None = None) -> BoundPlugin:
        """Return the plugin that `name(argument=value, ...)` stands for.

        `settings` are config keys, such as `train.weight_decay`, that only the plugin can apply. One that is not 0 is
        passed to the argument of the same name, and refused if there is none.
        """
        spec = parse_spec(text)
        plugin = self.find(spec.name)
        parameters, called = plugin.parameters, f"the {self.kind} {plugin.name}"
        arguments = dict(zip(parameters, spec.args, strict=False))
        if len(arguments) < len(spec.args) or arguments.keys() & spec.kwargs.keys():
            raise InputError(f"too many arguments: {called} takes {', '.join(parameters) or 'none'}")
        arguments |= spec.kwargs
        for name in arguments:
            if name in self._inputs or not (name in parameters or plugin.takes_any_keyword):
                raise InputError(f"{called} got an {unknown('argument', name, parameters)}")
        for key, value in (settings or {}).items():
            name = key.rpartition(".")[2]
            if value and name in arguments:
                raise InputError(f"{name} is given twice for {called}: in {text} and as {key}. Keep one.")
            if value and not (name in parameters or plugin.takes_any_keyword):
                raise InputError(f"{key} is set, but {called} has no argument {name}. Add one, or set {key}=0.")
            if value or (name in parameters and parameters[name].default is inspect.Parameter.empty):
                arguments.setdefault(name, value)
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and name not in arguments:
                raise InputError(f"{called} needs a value for {name}, as in {plugin.name}({name}=...)")
        return BoundPlugin(plugin, {name: plain_value(value, called) for name, value in arguments.items()})


def plain_value(value: Any, called: str) -> Any:
    """Return a parsed argument as Python would have read it, and refuse one that is a call."""
    if isinstance(value, Spec):
        if value.name != "dict" or value.args:
            raise InputError(f"{called} takes plain values as arguments, and {value.name}(...) is a call")
        return {name: plain_value(item, called) for name, item in value.kwargs.items()}
    return tuple(plain_value(item, called) for item in value) if isinstance(value, tuple) else value
