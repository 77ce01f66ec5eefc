"""Plugins that are plain functions with keyword arguments: optimisers, losses, metrics and data sources."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from actbench.errors import InputError, brief, unknown
from actbench.plugins.fingerprint import Source, calling_source
from actbench.plugins.registry import Registry
from actbench.specs import Spec, parse_spec
from actbench.usercode import at_line


@dataclass(frozen=True, eq=False)
class Plugin:
    """A user's function as it was registered."""

    kind: str
    function: Callable[..., Any]
    inputs: tuple[str, ...]
    """What actbench passes as its first arguments. A config sets the others."""
    source: Source
    declared: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of its decorator."""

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
        """Its name, source and arguments as JSON, equal for every spelling. Run IDs hash it."""
        plugin = self.plugin
        defaults = {name: repr(parameter.default) for name, parameter in plugin.parameters.items()}
        changed = {name: repr(value) for name, value in self.arguments.items() if repr(value) != defaults.get(name)}
        return {"name": plugin.name, "version": plugin.source.digest, "arguments": changed, **plugin.declared}

    def refusal(self, cause: str, error: BaseException | None = None) -> InputError:
        """An error that names the plugin and its file, and the line of that file at which `error` was raised."""
        plugin, file = self.plugin, self.plugin.source.file
        return InputError(f"the {plugin.kind} {plugin.name} ({file}{at_line(file, error)}) {cause}")

    @contextlib.contextmanager
    def blamed(self, failure: str = "raised") -> Iterator[None]:
        """Turn any exception into a refusal of the plugin. What the plugin prints goes to standard error."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except (Exception, SystemExit) as error:
            raise self.refusal(f"{failure} {brief(error)}", error) from error


class FunctionRegistry(Registry[Plugin]):
    """Users' functions of one kind, which all take the same leading `inputs`."""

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
        """Whether the text is `name` or `name(...)` for a registered name."""
        name, bracket, _ = text.strip().partition("(")
        return name.strip() in self and (not bracket or text.rstrip().endswith(")"))

    def bind(self, text: str, settings: Mapping[str, Any] | None = None) -> BoundPlugin:
        """The plugin that `name(argument=value, ...)` stands for.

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
                raise InputError(f"{key} is set, but {called} has no argument {name}. Add one, or leave {key} at 0.")
            if value or (name in parameters and parameters[name].default is inspect.Parameter.empty):
                arguments.setdefault(name, value)
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and name not in arguments:
                raise InputError(f"{called} needs a value for {name}, as in {plugin.name}({name}=...)")
        return BoundPlugin(plugin, {name: _plain(value, called) for name, value in arguments.items()})


def _plain(value: Any, called: str) -> Any:
    """An argument as Python would have read it."""
    if isinstance(value, Spec):
        if value.name != "dict" or value.args:
            raise InputError(f"{called} takes plain values as arguments, and {value.name}(...) is a call")
        return {name: _plain(item, called) for name, item in value.kwargs.items()}
    return tuple(_plain(item, called) for item in value) if isinstance(value, tuple) else value
