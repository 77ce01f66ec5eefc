"""The registry of model families, and a model as a config spells it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from actbench.config.defaults import DEFAULTS, FROZEN, Defaults, default_arguments
from actbench.errors import InputError, unknown
from actbench.models.base_widths import Widths, base_names, base_widths
from actbench.models.init import PRETRAINED
from actbench.models.pretrained import Pretrained
from actbench.plugins import Registry, Source, calling_source
from actbench.specs import parse_spec

Builder = TypeVar("Builder", bound=Callable[..., Any])
_GIVEN = ("act", "in_shape", "out_dim", "rngs")


@dataclass(frozen=True)
class Family:
    """A registered kind of model: the function that builds it, and what a study needs to know about it."""

    name: str
    build: Callable[..., Any]
    """Takes act, in_shape, out_dim and rngs, then the config's arguments, and returns a Flax module."""
    adjusts: str = "width"
    """The argument that budget matching varies."""
    layer_widths: Callable[..., tuple[int, ...]] | None = None
    """If that argument also takes one width for each layer, a function from all arguments to those widths."""
    derived: Mapping[str, Callable[..., Any]] = field(default_factory=dict, hash=False)
    """For an argument that is left at None, its value as a function of the others."""
    spatial: bool = False
    """Whether the model takes neighbouring inputs to be neighbours in space or time."""
    has_sites: bool = True
    revision: int = 1
    """Raise it when a built-in's numbers change, so that old runs are not reused."""
    source: Source | None = None

    def parameters_under(self, table: Defaults, task: str | None = None) -> dict[str, inspect.Parameter]:
        """Return the arguments that a config can set. The table has the defaults that a built-in's signature lacks."""
        found = dict(_signature(self.build)[len(_GIVEN) :])
        for name, value in ({} if self.source else default_arguments(table, self.name, task)).items():
            if name in found and found[name].default is inspect.Parameter.empty:
                found[name] = found[name].replace(default=_checked(found[name], value))
        return found

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The arguments that a config can set, with the frozen defaults that run IDs leave out."""
        return self.parameters_under(FROZEN)


def _signature(build: Any) -> list[tuple[str, inspect.Parameter]]:
    """Return a builder's parameters. An NNX class hides its constructor's signature behind that of its metaclass."""
    function = functools.partial(build.__init__, None) if issubclass(type(build), type) else build
    return list(inspect.signature(function).parameters.items())


MODELS: Registry[Family] = Registry("model")


@dataclass(frozen=True)
class ModelSpec:
    """A family with a value for each argument."""

    family: Family
    arguments: Mapping[str, Any]
    init: str | None = None
    """The model's own initialisation rule, which replaces the study's."""
    pretrained: Pretrained | None = None
    """The checkpoint that the model's runs start from, if there is one."""
    base: Mapping[str, Widths] | None = None
    """Under muP, the arguments in which its base model differs. It is empty at the base width."""

    @property
    def width(self) -> int | None:
        """The value of the argument that budget matching varies, or its first layer's. None if it is not a size."""
        width = self.layer_widths[0] if self.layer_widths else self.arguments.get(self.family.adjusts)
        return width if type(width) is int and width > 0 else None

    @property
    def layer_widths(self) -> tuple[int, ...]:
        """The value of that argument if a built-in model is given one width for each layer, and otherwise empty."""
        width = self.arguments.get(self.family.adjusts)
        return width if self.family.layer_widths and isinstance(width, tuple) else ()

    @property
    def context(self) -> int | None:
        """The number of tokens that a language model takes. Having this argument is what marks a model as one."""
        return self.arguments.get("context")

    def with_width(self, width: int | tuple[int, ...]) -> "ModelSpec":
        return dataclasses.replace(self, arguments={**self.arguments, self.family.adjusts: width})

    def without_mup(self, at_base: bool = False) -> "ModelSpec":
        """Return the model under the standard rule, at its written widths or at those of its base model."""
        widths = {name: each.base if at_base else each.written for name, each in (self.base or {}).items()}
        return dataclasses.replace(self, arguments={**self.arguments, **widths}, base=None)

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides the architecture, as JSON. Frozen defaults are left out, so a new argument changes no ID."""
        family, defaults = self.family, self.family.parameters
        arguments = {**self.arguments, **({"pretrained": self.pretrained.digest} if self.pretrained else {})}
        base = {f"base_{name}": repr(tuple(widths)) for name, widths in (self.base or {}).items()}
        return {
            "name": family.name,
            "version": family.source.digest if family.source else family.revision,
            "arguments": {name: repr(v) for name, v in arguments.items() if v != defaults[name].default} | base,
        }


def builtin(name: str, **facts: Any) -> Callable[[Builder], Builder]:
    """Register a built-in family. Its annotations validate its arguments, and `config.defaults` has their defaults."""

    def register(build: Builder) -> Builder:
        MODELS.builtin[name] = Family(name, build, **facts)
        return build

    return register


def model(build: Callable[..., Any] | None = None, *, adjusts: str = "width") -> Any:
    """Register a function `(act, in_shape, out_dim, rngs, width=..., ...)` that returns an NNX or a Linen module.

    The module maps a batch of shape (batch, *in_shape) to raw outputs of shape (batch, out_dim). A language model,
    which has an argument named `context`, maps tokens of shape (batch, length) to (batch, length, out_dim).

    Args:
        build: The function. It makes its activations from `act`, and a config can set its arguments after `rngs`.
        adjusts: The argument that budget matching varies, as in `@model(adjusts="hidden")`.
    """
    if build is None:
        return functools.partial(model, adjusts=adjusts)
    family = Family(build.__name__, build, adjusts, source=calling_source())
    if len(_signature(build)) < len(_GIVEN):
        raise InputError(f"the model {family.name} must take {', '.join(_GIVEN)} before its own arguments")
    if adjusts != "width" and adjusts not in family.parameters:
        raise InputError(f"the model {family.name} has no argument {adjusts!r} for budget matching to adjust")
    MODELS.add_own(family.name, family)
    return build


def resolve_model(
    text: str,
    changes: Mapping[str, Any] | None = None,
    root: Path = Path(),
    defaults: Defaults = DEFAULTS,
    task: str | None = None,
    first: ModelSpec | None = None,
) -> ModelSpec:
    """Return the model that a config spells, with a value for every argument.

    Args:
        text: The model's spelling, such as `mlp(width=64)`.
        changes: Arguments that replace those of the spelling, as an ablation or a rung gives them.
        root: The folder that a path of pretrained weights is relative to.
        defaults: The table that supplies a built-in family's other arguments.
        task: The study's task, on which those defaults may depend.
        first: Under muP, the model on a ladder's first rung, which has the base widths that the spelling does not name.
    """
    spec = parse_spec(text)
    family = MODELS.find(spec.name)
    parameters = family.parameters_under(defaults, task)
    positional = dict(zip(parameters, spec.args, strict=False))
    if len(positional) < len(spec.args) or positional.keys() & spec.kwargs.keys():
        raise InputError(f"too many arguments. {family.name} takes: {', '.join(parameters) or 'none'}")
    given = {**positional, **spec.kwargs, **(changes or {})}
    init = None if "init" in parameters else given.pop("init", None)
    if not isinstance(init, str | None):
        raise InputError(f"init must name a rule, such as he (got {init!r})")
    named = {name: given.pop(keyword) for keyword, name in base_names(parameters).items() if keyword in given}
    for name in given.keys() - parameters.keys():
        raise unknown(f"{family.name} argument", name, [*parameters, "init", *["base_width"] * ("width" in parameters)])
    arguments = {}
    for name, parameter in parameters.items():
        if name in given:
            arguments[name] = given[name] if family.source else _checked(parameter, given[name])
        elif parameter.default is not parameter.empty:
            arguments[name] = parameter.default
        elif parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            raise InputError(f"{family.name} needs a value for {name}")
    if not family.source and arguments.get("pretrained"):
        if named:
            raise InputError("muP has nothing to scale, since the weights are given. Leave the base width out.")
        return _from_weights(ModelSpec(family, arguments, init), given, root)
    arguments |= {name: rule(**arguments) for name, rule in family.derived.items() if arguments[name] is None}
    if first and first.family.name != family.name:
        raise InputError(
            f"muP scales it from the first rung's model, which is {first.family.name}. Keep to one family."
        )
    base = base_widths(arguments, family.adjusts, named, first.arguments if first else {}) if named or first else None
    return ModelSpec(family, arguments, init, base=base)


def _from_weights(written: ModelSpec, given: Mapping[str, Any], root: Path) -> ModelSpec:
    """Return the model at the sizes of its checkpoint. `given` has the arguments that the config spells out."""
    pretrained = Pretrained.find(written.arguments["pretrained"], root)
    for name, value in pretrained.arguments.items():
        if name in given and written.arguments[name] not in (value, None):
            raise InputError(
                f"{name}={given[name]!r} does not fit the weights, which have {name}={value!r}. Leave it out."
            )
    if written.init:
        raise InputError(f"init={written.init!r} has nothing to initialise, since the weights are given. Leave it out.")
    pretrained.config.check_context(written.arguments["context"])
    return ModelSpec(written.family, {**written.arguments, **pretrained.arguments}, PRETRAINED, pretrained)


_adapter = functools.cache(TypeAdapter)


def _checked(parameter: inspect.Parameter, value: Any) -> Any:
    try:
        return _adapter(parameter.annotation).validate_python(value)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise InputError(f"{parameter.name} {cause} (got {value!r})") from None
