"""A `Curve` evaluates an activation and its derivatives on NumPy arrays, in any precision.

The lab takes every measurement this way, with float64 as its reference. A user's function may cast to float32 inside,
so it is widened: otherwise the reference would share the errors that it is meant to reveal.
"""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from actbench.activations.definition import Activation, Keywords
from actbench.plugins import remembered
from actbench.records import Shape

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint")
CHUNK = 4096
"""Inputs are padded to a multiple of this length, so that a function is compiled once for all sizes."""
Wanted = tuple[int, ...] | tuple[str] | Literal["gated", "jacobian", "gated jacobian"]
"""What a program computes: a derivative as `Curve.derivative` describes it, or a function of whole rows."""


@contextlib.contextmanager
def precision(dtype: str = "float64") -> Iterator[None]:
    """Compute on the CPU, in 64-bit mode only for float64. NumPy does not warn, since the lab looks for overflow."""
    platforms = jax.config.values["jax_platforms"] or "cpu"
    with (
        jax.enable_x64(dtype == "float64"),
        jax.default_device("cpu") if "cpu" in platforms else contextlib.nullcontext(),
        np.errstate(all="ignore"),
    ):
        yield


@dataclass(frozen=True)
class Curve:
    """An activation as a function of one NumPy array. Inputs and results are float64, whatever `dtype` the work is in.

    For a function of two inputs, f(g, u), this is a section: one input varies while the other is held. The default is
    the section in g at u = 1, which is the gate if f is a gate times u. Derivatives are taken in reverse mode.
    """

    activation: Activation
    dtype: str = "float64"
    axis: int = 0
    """The input that varies: 0 for g and 1 for u."""
    held: float = 1.0
    """The value of the input that does not vary. `value` and `slope` also accept an array of values for it."""

    def value(self, z: Any, held: Any = None) -> np.ndarray:
        return self.derivative(z, (), held)

    def slope(self, z: Any, held: Any = None) -> np.ndarray:
        return self.derivative(z, (0,), held)

    def curvature(self, z: Any) -> np.ndarray:
        return self.derivative(z, (0, 0))

    def derivative(self, z: Any, variables: tuple[int, ...] | tuple[str], held: Any = None) -> np.ndarray:
        """Differentiate in each variable in turn: 0 is the input that varies, 1 the held one, and a name a knob."""
        z, held = np.broadcast_arrays(np.asarray(z, np.float64), self.held if held is None else held)
        compiled, knobs = self._program(variables)
        with precision(self.dtype):
            chunks = self._chunks(z)
            others = self._chunks(held) if self.activation.two_inputs else [None] * len(chunks)
            results = [compiled(chunk, other, knobs) for chunk, other in zip(chunks, others, strict=True)]
            return np.concatenate(results, axis=None)[: z.size].astype(np.float64).reshape(z.shape)

    def section(self, axis: int, held: float = 1.0) -> "Curve":
        """Return another section of the same function of two inputs."""
        return dataclasses.replace(self, axis=axis, held=held)

    @property
    def section_fields(self) -> dict[str, Any]:
        """The name of the input that varies and the value of the other, as fields of the lab's records."""
        activation = self.activation
        return {"input": activation.definition.inputs[self.axis], "held": self.held if activation.two_inputs else None}

    def partials(self, g: Any, u: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives of a function of two inputs in g and in u."""
        return self.section(0).slope(g, u), self.section(1).slope(u, g)

    def rows(self, z: np.ndarray, wanted: Wanted = ()) -> np.ndarray:
        """Apply the function to a matrix of shape (rows, channels) as a whole, as a vector activation needs.

        If `wanted` names a knob, the result is the derivative in it of each row's sum, weighted by 1, 2, 3 and so on.
        """
        compiled, knobs = self._program(wanted)
        with precision(self.dtype):
            return np.asarray(compiled(*self._inputs(z), knobs)).astype(np.float64)

    def unit(self, x: np.ndarray) -> np.ndarray:
        """Apply the whole unit to each row. A gated unit takes g from a row's first half, and u from its second."""
        return self.rows(x, "gated" if self.activation.gated else ())

    def jacobians(self, x: np.ndarray) -> np.ndarray:
        """Return the Jacobian of `unit` for each row of x, of shape (rows, outputs, inputs)."""
        return self.rows(x, "gated jacobian" if self.activation.gated else "jacobian")

    def at(self, **knobs: float) -> "Curve":
        """Return the same curve at other values of the knobs. They are not checked against their ranges."""
        moved = dataclasses.replace(self.activation, knobs={**self.activation.knobs, **knobs})
        return dataclasses.replace(self, activation=moved)

    @functools.cached_property
    def epsilon(self) -> float:
        """The machine epsilon of the value. It exceeds that of the dtype if some operations stay in a narrower type."""
        return self._rounding(self._text)

    @functools.cached_property
    def derivative_epsilon(self) -> float:
        """The machine epsilon of the derivative, which may stay in a narrow type even where the value was widened."""
        return max(self.epsilon, self._rounding(self._traced((0,))))

    @property
    def constants(self) -> list[float]:
        """The function's numeric literals and knobs, at which corners and special cases tend to lie."""
        literals = re.findall(r"(?<![\w.])-?\d[\d.]*(?:e[+-]?\d+)?(?=:f\d\d\[\])", self._text)
        return sorted({*map(float, literals), *self.activation.knobs.values()})

    @functools.cached_property
    def _text(self) -> str:
        return self._traced(())

    def _rounding(self, text: str) -> float:
        inner = [name for code, name in (("f32", "float32"), ("f16", "bfloat16")) if f"{code}[3,13]" in text]
        return max(float(jnp.finfo(name).eps) for name in [self.dtype, *inner])

    def _traced(self, wanted: Wanted) -> str:
        compiled, knobs = self._program(wanted)
        with precision(self.dtype):
            return str(compiled.trace(*self._inputs(np.zeros((3, 13))), knobs).jaxpr)

    def _program(self, wanted: Wanted) -> tuple[Any, dict[str, float]]:
        # Python floats are weakly typed, so passing knobs as arguments does not promote the result's dtype.
        activation, traced = self.activation, self.activation.traced_knobs
        formula, own = activation.definition.function, activation.definition.source is not None
        axis = self.axis if activation.two_inputs else None
        return _compiled(formula, own, activation.constants(traced), wanted, self.dtype, axis), traced

    def _inputs(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        z = z.astype(jnp.dtype(self.dtype))
        return z, np.full_like(z, self.held) if self.activation.two_inputs else None

    def _chunks(self, z: np.ndarray) -> np.ndarray:
        padded = np.ones((max(1, -(-z.size // CHUNK)), CHUNK, 1), jnp.dtype(self.dtype))
        padded.reshape(-1)[: z.size] = z.reshape(-1)
        return padded


@remembered
def _compiled(
    formula: Callable[..., jax.Array], own: bool, constants: Keywords, wanted: Wanted, dtype: str, axis: int | None
) -> Any:
    """Return a compiled function of the varying input, the held input and the knobs.

    `axis` and the held input are None for a function of one input. The cache is keyed by the function, so that its
    aliases and gated forms share their programs.
    """

    def value(z: jax.Array, held: Any, knobs: dict[str, Any]) -> jax.Array:
        inputs = (z,) if axis is None else (held, z) if axis else (z, held)
        return jnp.asarray(formula(*inputs, **dict(constants), **knobs)).astype(z.dtype)

    def gated(x: jax.Array, _: Any, knobs: dict[str, Any]) -> jax.Array:
        g, u = jnp.split(x, 2, axis=-1)
        return value(g, None, knobs) * u if axis is None else value(*((u, g) if axis else (g, u)), knobs)

    def differentiated(function: Callable[..., jax.Array], argument: Any) -> Callable[..., jax.Array]:
        return jax.grad(lambda *args: function(*args).sum(), argument)

    def by_row(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda row, held, knobs: function(row[None], None if held is None else held[None], knobs)[0]

    def in_knob(name: str, row: jax.Array, held: Any, knobs: dict[str, Any]) -> jax.Array:
        weights = jnp.arange(1, row.size + 1, dtype=row.dtype)
        return jax.grad(lambda knob: by_row(value)(row, held, {**knobs, name: knob}) @ weights)(knobs[name])

    function: Callable[..., jax.Array] = gated if wanted in ("gated", "gated jacobian") else value
    match wanted:
        case "jacobian" | "gated jacobian":
            function = jax.vmap(jax.jacrev(by_row(function)), (0, 0, None))
        case (str() as knob,):
            function = jax.vmap(functools.partial(in_knob, knob), (0, 0, None))
        case tuple():
            function = functools.reduce(differentiated, wanted, function)
    if dtype == "float64":
        return jax.jit(widened(function) if own else function)
    # By default XLA may keep half-precision intermediates in float32, which would hide faults from the checks.
    return jax.jit(function, compiler_options={"xla_allow_excess_precision": False})


def sample_shape(activation: Activation, z: np.ndarray | None = None) -> Shape:
    """Sample the values and derivatives, by default at 101 points of [-5, 5].

    A vector activation is given two channels, with the second held at 0, and the first is sampled. A function of two
    inputs is sampled in g at u = 1.
    """
    z = np.linspace(-5, 5, 101).round(6) if z is None else z
    curve = Curve(activation)
    if activation.definition.kind == "vector":
        value, above, below = (curve.rows(np.stack([z + h, 0 * z], axis=1))[:, 0] for h in (0, 1e-3, -1e-3))
        slope = (above - below) / 2e-3
    else:
        value, slope = curve.value(z), curve.slope(z)
    return Shape(z=tuple(z.tolist()), value=rounded(value), slope=rounded(slope))


def rounded(values: np.ndarray, digits: int = 6) -> tuple[float | None, ...]:
    """Round numbers for storing in a record, with None for those that are not finite."""
    return tuple(float(f"{value:.{digits}g}") if math.isfinite(value) else None for value in values.tolist())


def widened(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Wrap a function so that its float32 operations run in float64. Differentiate first, as custom rules are lost."""

    def wide_function(*args: Any) -> jax.Array:
        traced = jax.make_jaxpr(function)(*args)
        if "f32[" in str(traced):
            try:
                return _run(traced, jax.tree.leaves(args))[0]
            except Exception:
                pass  # Loops and bit casts cannot be widened. `Curve.epsilon` then reports float32's precision.
        return function(*args)

    return wide_function


def _run(program: Any, args: Sequence[Any]) -> list[Any]:
    """Interpret a jaxpr with float64 in place of every float32."""
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(program, "consts", ()), *args], strict=True))

    def read(variable: Any) -> Any:
        value = variable.val if isinstance(variable, core.Literal) else values[variable]
        return jnp.asarray(value, jnp.float64) if variable.aval.dtype == jnp.float32 else value

    for equation in jaxpr.eqns:
        inputs, primitive = [read(variable) for variable in equation.invars], equation.primitive
        if primitive.name in _CALLS:
            outputs = _run(equation.params.get("jaxpr") or equation.params["call_jaxpr"], inputs)
        elif primitive.name == "bitcast_convert_type" or any(hasattr(p, "eqns") for p in equation.params.values()):
            raise TypeError(f"cannot widen {primitive.name}")
        else:
            outputs = primitive.bind(*inputs, **{name: _wider(value) for name, value in equation.params.items()})
            outputs = outputs if primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _wider(parameter: Any) -> Any:
    return np.dtype("float64") if isinstance(parameter, np.dtype) and parameter == np.float32 else parameter
