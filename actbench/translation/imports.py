"""Finds the translation that a spelling names: in a study folder, or by running the user's PyTorch code."""

import contextlib
import hashlib
import importlib
import importlib.util
import inspect
import keyword
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from actbench.activations.catalogue import ACTIVATIONS
from actbench.activations.declare import BUILDERS, SETTINGS
from actbench.activations.definition import Definition
from actbench.errors import InputError, brief, expanded, unknown
from actbench.plugins import (
    at_line,
    beside,
    blamed_on,
    execute,
    importing_afresh,
    own_file,
    own_files_read,
    plain_value,
)
from actbench.records.translation import Translation
from actbench.specs import Spec, parse_spec
from actbench.translation.expressions import Untranslatable
from actbench.translation.interpreter import definition_of

_EXAMPLE = 'torch("mine.py:QELU", alpha=0.5) or torch("torch.nn:Mish")'


class Imports:
    """The imported activations of one config.

    Attributes:
        warnings: What a user should know about them.
    """

    def __init__(self, root: Path | None = Path(), stored: Iterable[Translation] = ()) -> None:
        """Files are found from `root`. The `stored` translations of a study folder stand in for their originals.

        A reader of a folder gives no root, and then no file or module that the folder names is run.
        """
        self._root = root
        self._stored = {parse_spec(each.spelling).text: each for each in stored}
        self._used: dict[str, Translation] = {}
        self.warnings: list[str] = []

    @property
    def used(self) -> tuple[Translation, ...]:
        """The translation of each import so far."""
        return tuple(self._used.values())

    def find(self, name: str) -> Definition:
        """Return the activation of this name. One that `from_torch` registered may be known from the folder alone."""
        registered = ACTIVATIONS.get(name)
        if name not in self._stored:
            definition = ACTIVATIONS.find(name)
        else:
            definition = definition_of(self._stored[name], name)
            if registered and registered.translation and registered != definition:
                self._warn_of_change(name)
        if definition.translation:
            self._used[name] = definition.translation
        return definition

    def define(self, spec: Spec) -> tuple[Definition, Spec]:
        """Import `torch(...)`. Return its definition, and a spec of the `SETTINGS` that are given."""
        if spec.text not in self._used:
            self._used[spec.text] = self._stored.get(spec.text) or _imported(spec, self._root)
            for file, before in self._used[spec.text].files.items():
                if self._root and _digest(self._root / file) not in (before, None):
                    self._warn_of_change(spec.text)
        translation = self._used[spec.text]
        settings = {key: spec.kwargs[key] for key in SETTINGS if key in spec.kwargs and key not in translation.settings}
        return definition_of(translation), Spec(translation.name, (), settings)

    def _warn_of_change(self, text: str) -> None:
        self.warnings.append(
            f"The code of {text} has changed since this folder imported it. The folder goes on with the earlier code. "
            "To train the new code, run the study's config."
        )


def from_torch(original: Any, /, name: str | None = None, **arguments: Any) -> str:
    """Translate a PyTorch activation to JAX, check it against the original, and register it.

    Args:
        original: A `torch.nn.Module`, its class, or a function. It takes one tensor and keeps its shape or halves its
            channels, or it takes the two projections of a gated unit. Its parameters become learned knobs that start
            from their present values.
        name: The name to register, which hides any built-in. The default is the original's in lower case, with
            `torch_` before it if a built-in has that name.
        **arguments: The arguments of the class, or further ones of the function.

    Returns:
        The name, which spells the activation in a config and in `get_activation`.

    Raises:
        InputError: The original is random, keeps state, depends on the batch or the mode, has an operator that cannot
            be translated, or differs from its translation.
    """
    if name is not None and not (isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)):
        raise InputError(f"name must be one word, such as qelu, because it spells the activation. It is {name!r}.")
    if name in BUILDERS:
        raise InputError(f"{name}(...) builds {BUILDERS[name]}, so an activation cannot have that name")
    if isinstance(original, str):
        raise InputError(f"from_torch takes a module or a function. A config names one in a file as {_EXAMPLE}.")
    _require_pytorch()
    translation = _translated(original, (), arguments)
    own = translation.name.lower()
    name = name or (f"torch_{own}" if own in (*ACTIVATIONS.builtin, *BUILDERS) or keyword.iskeyword(own) else own)
    ACTIVATIONS.add_own(name, definition_of(translation.model_copy(update={"spelling": name}), name), is_stored=True)
    return name


def with_files_moved(text: str, root: Path, moved: Callable[[str], str]) -> str:
    """Return an activation's spelling with another path for the file that it imports, if it imports one."""

    def within(value: Any) -> Any:
        inner = parse_spec(value) if isinstance(value, str) else value
        return value if inner is None or changed(inner) == inner else changed(inner)

    def changed(spec: Spec) -> Spec:
        match spec:
            case Spec("gated" | "layers" | "sites", args, kwargs):
                sites = {key: within(value) for key, value in kwargs.items() if spec.name == "sites" and key != "name"}
                return replace(spec, args=tuple(map(within, args)), kwargs={**kwargs, **sites})
            case Spec("torch", (str() as reference, *others)):
                place, _, path = reference.rpartition(":")
                return replace(spec, args=(f"{moved(file)}:{path}", *others)) if (file := _file(place, root)) else spec
        return spec

    spec = parse_spec(text)
    return text if changed(spec) == spec else changed(spec).text


def _imported(spec: Spec, root: Path | None) -> Translation:
    """Run the file or import the module that a spec names, and translate the object in it."""
    if root is None:
        raise InputError("the study folder lacks its translation. Run the study's config, which imports it again.")
    reference, *args = spec.args or (None,)
    place, _, path = reference.rpartition(":") if isinstance(reference, str) else ("", "", "")
    if not (place and all(part.isidentifier() for part in path.split("."))):
        raise InputError(f"name a file or a module, and a class or a function in it, as in {_EXAMPLE}")
    _require_pytorch()
    module = _module(place, root)
    target: Any = module
    for name in path.split("."):
        if not hasattr(target, name):
            names = [each for each in dir(target) if not each.startswith("_") and callable(getattr(target, each, None))]
            raise InputError(f"{place} has an {unknown('class or function', name, names)}")
        target = getattr(target, name)
    settings = tuple(key for key in SETTINGS if key in spec.kwargs and key in _argument_names(target))
    kwargs = {key: value for key, value in spec.kwargs.items() if key in settings or key not in SETTINGS}
    file = own_file(module)
    with contextlib.ExitStack() as stack:
        for each in (_top_package(file, root), file) if file else ():
            stack.enter_context(beside(each))
        translation = _translated(
            target,
            plain_value(tuple(args), path),
            {key: plain_value(value, path) for key, value in kwargs.items()},
            file,
        )
    files = {
        os.path.relpath(each, root.resolve()): _digest(each) for each in ([file, *own_files_read()] if file else [])
    }
    return translation.model_copy(update={"spelling": spec.text, "settings": settings, "files": files})


def _file(place: str, root: Path) -> str | None:
    """Return the path of the file that is meant, or None for a module that Python finds by itself."""
    return place if place.endswith(".py") else f"{place}.py" if (root / expanded(f"{place}.py")).is_file() else None


def _module(place: str, root: Path) -> ModuleType:
    """Return a user's file, which is run afresh, or an installed module."""
    if file := _file(place, root):
        path = root / expanded(file)
        with beside(top := _top_package(path, root)):
            return execute(path, "file", ".".join(path.resolve().parent.relative_to(top.parent).parts))
    if not all(part.isidentifier() for part in place.split(".")) or (root / place).is_file():
        raise InputError(f"{place} is no .py file and no module. Name the code, since nothing is unpickled.")
    with importing_afresh(), blamed_on(root / place, "module"):
        return importlib.import_module(place)


def _top_package(file: Path, root: Path) -> Path:
    """Return the outermost package that holds a file, or else the file. Its own project's imports start beside that.

    Below the config's folder, a package needs no `__init__.py`.
    """
    top, root = file.resolve(), root.resolve()
    while top.parent.name and (top.parent / "__init__.py").is_file():
        top = top.parent
    return root / top.relative_to(root).parts[0] if top == file.resolve() and root in top.parents else top


def _translated(target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], file: Path | None = None) -> Translation:
    from actbench.translation.original import Maker
    from actbench.translation.translator import translate

    maker = Maker(target, args, kwargs)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return translate(maker)
    except Untranslatable as error:
        raise InputError(f"{maker.name} {error}.") from None
    except (Exception, SystemExit) as error:
        line = at_line(str(file), error)
        raise InputError(f"{maker.name}{f' ({file}{line})' * bool(line)} raised {brief(error)}") from error


def _argument_names(target: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(target).parameters)
    except (TypeError, ValueError):
        return []


def _require_pytorch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise InputError(
            "importing it needs PyTorch, which is not installed. Install actbench with its torch extra: "
            "pip install 'PATH[torch]'. A study that has imported it goes on without, with `actbench run FOLDER`."
        )


def _digest(file: Path) -> str | None:
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()[:16] if file.is_file() else None
    except OSError:
        return None
