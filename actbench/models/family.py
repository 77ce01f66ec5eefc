"""The registry of model families, and a model as a config spells it."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from actbench.errors import InputError, unknown
from actbench.plugins import Registry, Source, calling_source
from actbench.specs import parse_spec

Builder = TypeVar("Builder", bound=Callable[..., Any])
_GIVEN = ("act", "in_shape", "out_dim", "rngs")


@dataclass(frozen=True)
class Family:
    name: str
    build: Callable[..., Any]
    """Takes act, in_shape, out_dim and rngs, then the config's arguments, and returns a Flax module."""
    adjusts: str = "width"
    """The argument that budget matching varies."""
    has_sites: bool = True
    revision: int = 1
    """Raise it when a built-in's numbers change, so that old runs are not reused."""
    source: Source | None = None

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.build).parameters.items())[len(_GIVEN) :])


MODELS: Registry[Family] = Registry("model")


@dataclass(frozen=True)
class ModelSpec:
    """A family with a value for each argument."""

    family: Family
    arguments: Mapping[str, Any]
    init: str | None = None
    """The model's own initialisation rule, which replaces the study's."""

    @property
    def width(self) -> int | None:
        """The value of the argument that budget matching varies, if the model has it."""
        return self.arguments.get(self.family.adjusts)

    def with_width(self, width: int) -> "ModelSpec":
        return dataclasses.replace(self, arguments={**self.arguments, self.family.adjusts: width})

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides the architecture, as JSON. Defaults are left out, so a new argument changes no run ID."""
        family, defaults = self.family, self.family.parameters
        return {
            "name": family.name,
            "version": family.source.digest if family.source else family.revision,
            "arguments": {name: repr(v) for name, v in self.arguments.items() if v != defaults[name].default},
        }


def builtin(name: str, **facts: Any) -> Callable[[Builder], Builder]:
    """Register a built-in family. Its annotations validate a config's arguments, and its defaults never change."""

    def register(build: Builder) -> Builder:
        MODELS.builtin[name] = Family(name, build, **facts)
        return build

    return register


def model(build: Builder) -> Builder:
    """Register a function `(act, in_shape, out_dim, rngs, width=..., ...)` that returns a Flax module."""
    if len(inspect.signature(build).parameters) < len(_GIVEN):
        raise InputError(f"the model {build.__name__} must take {', '.join(_GIVEN)} before its own arguments")
    MODELS.add_own(build.__name__, Family(build.__name__, build, source=calling_source()))
    return build


def resolve_model(text: str, changes: Mapping[str, Any] | None = None) -> ModelSpec:
    """The model that `text` names, with `changes` to its arguments."""
    spec = parse_spec(text)
    family = MODELS.find(spec.name)
    parameters = family.parameters
    positional = dict(zip(parameters, spec.args, strict=False))
    if len(positional) < len(spec.args) or positional.keys() & spec.kwargs.keys():
        raise InputError(f"too many arguments. {family.name} takes: {', '.join(parameters) or 'none'}")
    given = {**positional, **spec.kwargs, **(changes or {})}
    init = None if "init" in parameters else given.pop("init", None)
    for name in given.keys() - parameters.keys():
        raise unknown(f"{family.name} argument", name, [*parameters, "init"])
    arguments = {}
    for name, parameter in parameters.items():
        if name in given:
            arguments[name] = given[name] if family.source else _checked(parameter, given[name])
        elif parameter.default is not parameter.empty:
            arguments[name] = parameter.default
        elif parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            raise InputError(f"{family.name} needs a value for {name}")
    return ModelSpec(family, arguments, init)


def _checked(parameter: inspect.Parameter, value: Any) -> Any:
    try:
        return TypeAdapter(parameter.annotation).validate_python(value)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise InputError(f"{parameter.name} {cause} (got {value!r})") from None
