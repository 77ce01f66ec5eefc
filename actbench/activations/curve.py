"""An activation as a function of NumPy arrays, with its derivatives, in any precision. The lab measures through it."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from actbench.activations.definition import Activation
from actbench.activations.widen import widened

CHUNK = 4096
"""Inputs are padded to multiples of this, so that a function is compiled once for all sizes."""
Keywords = tuple[tuple[str, Any], ...]
Wanted = int | tuple[str] | Literal["gated", "jacobian", "gated jacobian"]
"""A derivative's order, the knob to differentiate in, or a function of whole rows."""


@contextlib.contextmanager
def precision(dtype: str = "float64") -> Iterator[None]:
    """Compute on the host, in 64-bit mode only for float64. Overflow is data here, so NumPy keeps quiet about it."""
    platforms = jax.config.values["jax_platforms"] or "cpu"
    with (
        jax.enable_x64(dtype == "float64"),
        jax.default_device("cpu") if "cpu" in platforms else contextlib.nullcontext(),
        np.errstate(all="ignore"),
    ):
        yield


@dataclass(frozen=True)
class Curve:
    """Inputs and results are float64 arrays. The work between them is done in `dtype`, and in reverse mode."""

    activation: Activation
    dtype: str = "float64"

    def value(self, z: Any) -> np.ndarray:
        return self._pointwise(z, 0)

    def slope(self, z: Any) -> np.ndarray:
        return self._pointwise(z, 1)

    def curvature(self, z: Any) -> np.ndarray:
        return self._pointwise(z, 2)

    def knob_slope(self, z: Any, knob: str) -> np.ndarray:
        return self._pointwise(z, (knob,))

    def rows(self, z: np.ndarray) -> np.ndarray:
        """The values for a matrix that is passed whole, as a vector activation needs."""
        return self._whole(z, 0)

    def unit(self, x: np.ndarray) -> np.ndarray:
        """Like `rows`, but a gated unit takes its gate's inputs from the first half of a row, and multiplies."""
        return self._whole(x, "gated" if self.activation.gated else 0)

    def jacobians(self, x: np.ndarray) -> np.ndarray:
        """Of `unit`, by row, output and input."""
        return self._whole(x, "gated jacobian" if self.activation.gated else "jacobian")

    def knob_rows(self, z: np.ndarray, knob: str) -> np.ndarray:
        """The derivative of each row's weighted sum in a knob. The weights are 1, 2, 3 and so on."""
        return self._whole(z, (knob,))

    def at(self, **knobs: float) -> "Curve":
        """At other knobs, which are not checked."""
        return Curve(dataclasses.replace(self.activation, knobs={**self.activation.knobs, **knobs}), self.dtype)

    @functools.cached_property
    def epsilon(self) -> float:
        """The rounding of the work, which is coarser than the dtype's if part of it stays in a narrower type."""
        return self._rounding(self._text)

    @functools.cached_property
    def slope_epsilon(self) -> float:
        """The same for the slope, whose code may stay narrow although the value's is widened."""
        return max(self.epsilon, self._rounding(self._traced(1)))

    @property
    def constants(self) -> list[float]:
        """The numbers in the function's code and its knobs. Special cases tend to sit at them."""
        literals = re.findall(r"(?<![\w.])-?\d[\d.]*(?:e[+-]?\d+)?(?=:f\d\d\[\])", self._text)
        return sorted({*map(float, literals), *self.activation.knobs.values()})

    @functools.cached_property
    def _text(self) -> str:
        return self._traced(0)

    def _rounding(self, text: str) -> float:
        inner = [name for code, name in (("f32", "float32"), ("f16", "bfloat16")) if f"{code}[3,13]" in text]
        return max(float(jnp.finfo(name).eps) for name in [self.dtype, *inner])

    def _traced(self, order: int) -> str:
        compiled, knobs = self._program(order)
        with precision(self.dtype):
            return str(compiled.trace(np.zeros((3, 13), jnp.dtype(self.dtype)), knobs).jaxpr)

    def _program(self, wanted: Wanted) -> tuple[Any, dict[str, float]]:
        activation = self.activation
        # Python floats are weakly typed, so as arguments they promote no more than constants would.
        traced = dict(activation.knobs) if activation.traceable_knobs else {}
        constants = {**activation.options, **({} if traced else activation.knobs)}
        formula, own = activation.definition.function, activation.definition.source is not None
        return _compiled(formula, own, tuple(constants.items()), wanted, self.dtype), traced

    def _whole(self, z: np.ndarray, wanted: Wanted) -> np.ndarray:
        compiled, knobs = self._program(wanted)
        with precision(self.dtype):
            return np.asarray(compiled(z.astype(jnp.dtype(self.dtype)), knobs)).astype(np.float64)

    def _pointwise(self, z: Any, wanted: Wanted) -> np.ndarray:
        z = np.asarray(z, np.float64)
        compiled, knobs = self._program(wanted)
        with precision(self.dtype):
            padded = np.ones((max(1, -(-z.size // CHUNK)), CHUNK, 1), jnp.dtype(self.dtype))
            padded.reshape(-1)[: z.size] = z.reshape(-1)
            results = [compiled(chunk, knobs) for chunk in padded]
            return np.concatenate(results, axis=None)[: z.size].astype(np.float64).reshape(z.shape)


@functools.lru_cache(maxsize=1024)
def _compiled(formula: Callable[..., jax.Array], own: bool, constants: Keywords, wanted: Wanted, dtype: str) -> Any:
    """Keyed by the function, so that its aliases and gated forms share their programs."""

    def value(z: jax.Array, knobs: dict[str, Any]) -> jax.Array:
        return jnp.asarray(formula(z, **dict(constants), **knobs)).astype(z.dtype)

    def gated(x: jax.Array, knobs: dict[str, Any]) -> jax.Array:
        gate, other = jnp.split(x, 2, axis=-1)
        return value(gate, knobs) * other

    def differentiated(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return jax.grad(lambda z, knobs: function(z, knobs).sum())

    def in_knob(row: jax.Array, knobs: dict[str, Any]) -> jax.Array:
        (name,) = wanted  # type: ignore[misc, str-unpack]
        weights = jnp.arange(1, row.size + 1, dtype=row.dtype)
        return jax.grad(lambda knob: value(row[None], {**knobs, name: knob})[0] @ weights)(knobs[name])

    function: Callable[..., jax.Array] = gated if wanted in ("gated", "gated jacobian") else value
    if isinstance(wanted, int):
        for _ in range(wanted):
            function = differentiated(function)
    elif isinstance(wanted, tuple):
        function = jax.vmap(in_knob, (0, None))
    elif wanted != "gated":
        unit = function
        function = jax.vmap(jax.jacrev(lambda row, knobs: unit(row[None], knobs)[0]), (0, None))
    if dtype == "float64":
        return jax.jit(widened(function) if own else function)
    # The compiler may keep half-precision intermediates in float32, and hide faults that other programs would meet.
    return jax.jit(function, compiler_options={"xla_allow_excess_precision": False})
