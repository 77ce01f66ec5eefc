"""What an activation is: a definition in the registry, and that definition at chosen knobs."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp

from actbench.activations.knobs import Knob
from actbench.errors import InputError, unknown
from actbench.plugins import Source
from actbench.records.formula import Formula

Kind = Literal["pointwise", "vector"]
Interval = tuple[float, float]


@dataclass(frozen=True)
class Recipe:
    """What an activation needs around it, whatever the study's rules."""

    init: Literal["lecun", "siren"] | None = None
    alpha_dropout: bool = False


@dataclass(frozen=True)
class Claims:
    """What an author declares, for `check` to test. Each may be a function of the knobs that it names."""

    zero_at_zero: bool | Callable[..., bool] = False
    monotonic: bool | Callable[..., bool] = False
    odd: bool | Callable[..., bool] = False
    even: bool | Callable[..., bool] = False
    homogeneous: bool | Callable[..., bool] = False
    """f(cz) = c f(z) for c > 0."""
    bounds: Interval | Callable[..., Interval] | None = None
    slope_bounds: Interval | Callable[..., Interval] | None = None
    jumps: tuple[float, ...] | Callable[..., tuple[float, ...]] = ()
    """Inputs at which the value jumps on purpose."""

    def at(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The claims that are made at these knobs."""
        claims = {name: call_with(claim, keywords) if callable(claim) else claim for name, claim in vars(self).items()}
        return {name: claim for name, claim in claims.items() if claim}


def call_with(function: Callable[..., Any], keywords: Mapping[str, Any], *args: Any) -> Any:
    """Call a function with those of the keywords that it takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(*args, **{name: value for name, value in keywords.items() if takes_all or name in parameters})


@dataclass(frozen=True)
class Definition:
    name: str
    function: Callable[..., jax.Array]
    """Takes the input, then knobs and options by keyword. A vector activation acts along the last axis."""
    knobs: Mapping[str, Knob] = field(default_factory=dict, hash=False)
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Defaults of the keywords that are not real numbers. They are constants of the compiled program."""
    kind: Kind = "pointwise"
    gated: bool = False
    """The function is a gate: the unit computes function(x W) * (x V)."""
    learn: bool = False
    """The knobs are learned unless a config says otherwise."""
    slope: Callable[..., Any] | None = None
    """The derivative as written on paper, or a vector activation's Jacobian. Only `check` calls it."""
    claims: Claims = field(default=Claims(), hash=False)
    doc: str = ""
    """The formula on the first line, then anything else."""
    alias_of: str | None = None
    """The built-in that this one is another spelling of, gated or learned."""
    recipe: Recipe = Recipe()
    revision: int | str = 1
    """Raise it when a built-in's numbers change, so that old runs are not reused. A formula has a digest."""
    source: Source | None = None
    """Where a user's activation was defined."""
    written: Formula | None = field(default=None, compare=False)
    """The formula that it was compiled from, if it was."""

    @property
    def formula(self) -> str:
        return self.doc.partition("\n")[0].removesuffix(".")


@dataclass(frozen=True)
class Activation:
    """A definition with a value for each knob and option."""

    definition: Definition
    knobs: Mapping[str, float] = field(hash=False)
    gated: bool = False
    learn: bool = False
    per_channel: bool = False
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The options that differ from their defaults."""

    def __call__(self, z: jax.Array, **knobs: Any) -> jax.Array:
        """The function, or a gated unit's gate, in the input's dtype. A knob is a scalar or one value per channel."""
        z = jnp.asarray(z)
        if not jnp.issubdtype(z.dtype, jnp.floating):
            z = z.astype(float)
        knobs = {name: jax.lax.broadcast_to_rank(k, z.ndim) if jnp.ndim(k) else k for name, k in knobs.items()}
        return jnp.asarray(self.definition.function(z, **self.options, **{**self.knobs, **knobs})).astype(z.dtype)

    def with_knobs(self, knobs: Mapping[str, Any]) -> "Activation":
        """The same activation with some knobs changed, after checking all names and ranges."""
        definition = self.definition
        for name in knobs:
            if name in definition.options:
                raise InputError(f"{name} of {definition.name} is an option, not a real knob. Give it a float default.")
            if name not in definition.knobs:
                raise unknown(f"{definition.name} knob", name, [*definition.knobs, *definition.options])
        values = {**self.knobs, **knobs}
        checked = {name: knob.check(name, values[name], self.learn) for name, knob in definition.knobs.items()}
        return dataclasses.replace(self, knobs=checked)

    @property
    def keywords(self) -> dict[str, Any]:
        """The value of every knob and option."""
        return {**self.definition.options, **self.options, **self.knobs}

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides the numbers, as JSON, and equal for every spelling. Run IDs hash it."""
        definition = self.definition
        extras = {"gated": self.gated, "learn": self.learn, "per_channel": self.per_channel, "options": self.options}
        return {
            "name": definition.alias_of or definition.name,
            "version": definition.source.digest if definition.source else definition.revision,
            "knobs": dict(self.knobs),
            **{name: value for name, value in extras.items() if value},
        }

    @property
    def traceable_knobs(self) -> bool:
        """Whether knobs can be arguments of a compiled program. A function that branches on one needs constants."""
        return _can_trace_knobs(self.definition, tuple(self.options.items()))


@functools.lru_cache(maxsize=256)
def _can_trace_knobs(definition: Definition, options: tuple[tuple[str, Any], ...]) -> bool:
    knobs = dict.fromkeys(definition.knobs, jax.ShapeDtypeStruct((), jnp.float32))
    function = functools.partial(definition.function, **dict(options))
    try:
        jax.eval_shape(function, jax.ShapeDtypeStruct((2, 8), jnp.float32), **knobs)
    except Exception:
        return False
    return True
