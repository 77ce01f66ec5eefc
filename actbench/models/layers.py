"""The layers that `act` makes, and the sites at which the activation under study is applied.

Each layer computes in the dtype of its weights.
"""

import contextlib
import contextvars
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from actbench.activations import Activation
from actbench.activations.assignment import HIDDEN
from actbench.errors import InputError
from actbench.models.init import Init, Wiring
from actbench.models.kernels import Dropout, attend, current, lean
from actbench.models.sharding import device_count, whole

SITE_SCOPE = "actbench_site"
BLOCK_SCOPE = "actbench_block"
"""The names that mark operations in a traced program: a site's with its kind, and a declared block's with a number."""
NORMS = ("none", "batch", "layer", "rms")
MOST_COORDINATES = 16
"""A dense layer with at most this many inputs does not round float32 inputs to its dtype, which costs very little."""
EPSILON = 1e-5
_MOMENTUM = 0.9
_SELF_NORMALISING_FLOOR = -1.0507009873554805 * 1.6732632423543772


class Identity(nnx.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        return x


class Norm(nnx.Module):
    """Batch, layer or RMS normalisation of the last axis. Statistics are float32, and the result has the input's dtype.

    With `positions`, batch statistics are kept apart for each position of a sequence. Pooled statistics would show
    every position its future.
    """

    def __init__(
        self, kind: str, channels: int, bias: bool, positions: int | None = None, epsilon: float = EPSILON
    ) -> None:
        self.kind = kind
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(channels, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(channels, jnp.float32)) if bias and kind != "rms" else nnx.data(None)
        if kind == "batch":
            shape = (positions, channels) if positions else (channels,)
            self.mean = nnx.BatchStat(jnp.zeros(shape, jnp.float32))
            self.var = nnx.BatchStat(jnp.ones(shape, jnp.float32))
            self.use_running_average = False

    def __call__(self, x: jax.Array) -> jax.Array:
        """Batch normalisation updates its running statistics, so the backward pass must not compute it again."""
        return self._normalise(x) if self.kind == "batch" else lean(self._normalise, x)

    def _normalise(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.kind == "batch":
            y, variance = self._across_batch(y)
            y = y * jax.lax.rsqrt(variance + self.epsilon) * _like(self.scale[...], y)
        elif current().fewest_passes and x.dtype == jnp.bfloat16:
            y = _scaled(y, _like(self.scale[...], y), self.kind == "layer", self.epsilon)
        else:
            y = _normalised(y, self.kind == "layer", self.epsilon) * _like(self.scale[...], y)
        return (y if self.bias is None else y + _like(self.bias[...], y)).astype(x.dtype)

    def _across_batch(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the centred input and the variance. In training, also update the running statistics."""
        axes = tuple(range(x.ndim - self.mean.ndim))
        if self.use_running_average:
            mean, variance = (_like(stat[: x.shape[len(axes)]], x) for stat in (self.mean, self.var))
            return x - mean, variance
        if math.prod(x.shape[: len(axes)]) < 2:
            raise InputError("batch normalisation needs a train.batch_size of 2 or more")
        mean = x.mean(axes, keepdims=True)
        variance = jnp.square(x - mean).mean(axes, keepdims=True)
        for running, batch in ((self.mean, mean), (self.var, variance)):
            running[...] = _MOMENTUM * running[...] + (1 - _MOMENTUM) * jax.lax.stop_gradient(batch.squeeze(axes))
        return x - mean, variance


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _normalised(x: jax.Array, centre: bool, epsilon: float) -> jax.Array:
    return jnp.multiply(*_centred_and_gain(x, centre, epsilon))


@_normalised.defjvp
def _normalised_jvp(
    centre: bool, epsilon: float, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Write the derivative in terms of the result, which takes fewer passes than differentiating each statistic."""
    centred, gain = _centred_and_gain(*primals, centre, epsilon)
    y, change = centred * gain, tangents[0] * gain
    shift = change.mean(-1, keepdims=True) if centre else 0
    return y, change - shift - y * (y * change).mean(-1, keepdims=True)


def _centred_and_gain(x: jax.Array, centre: bool, epsilon: float) -> tuple[jax.Array, jax.Array]:
    """Return the rows, centred if `centre` is set, and the factors that give them a mean square of 1."""
    x = x - x.mean(-1, keepdims=True) if centre else x
    return x, jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _scaled(x: jax.Array, scale: jax.Array, centre: bool, epsilon: float) -> jax.Array:
    """Return `_normalised` times a scale, with the derivative that a GPU needs the fewest passes for."""
    return _normalised(x, centre, epsilon) * scale


@_scaled.defjvp
def _scaled_jvp(centre: bool, epsilon: float, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Differentiate a form whose sums do not depend on each other, so that one kernel takes them all.

    A large mean cancels digits of this variance. So it suits only an `x` that has lost more by rounding to bfloat16.
    """

    def by_moments(x: jax.Array, scale: jax.Array) -> jax.Array:
        if not centre:
            return jnp.multiply(*_centred_and_gain(x, centre, epsilon)) * scale
        mean = x.mean(-1, keepdims=True)
        variance = jnp.square(x).mean(-1, keepdims=True) - mean * mean
        gain = jax.lax.rsqrt(jnp.maximum(variance, 0) + epsilon)
        return (x * gain - mean * gain) * scale

    return _scaled(*primals, centre, epsilon), jax.jvp(by_moments, primals, tangents)[1]


class Dense(nnx.Module):
    """A matrix product, followed by an optional bias and an optional normalisation."""

    def __init__(
        self, shape: tuple[int, ...], init: Init, wiring: Wiring, key: jax.Array, bias: bool, norm: Any = None
    ) -> None:
        self.is_head, self.input_axes = wiring.is_head, len(shape) - 1
        self.kernel = nnx.Param(init.weights(key, shape, wiring))
        # Batch normalisation would cancel a bias, and Adam would then move it on rounding errors alone.
        has_bias = bias and not (isinstance(norm, Norm) and norm.kind == "batch")
        self.bias = nnx.Param(init.bias(jax.random.fold_in(key, 1), shape, wiring)) if has_bias else nnx.data(None)
        self.norm = Identity() if norm is None else norm

    def __call__(self, x: jax.Array) -> jax.Array:
        is_precise = x.dtype == jnp.float32 and self.kernel.ndim == 2 and x.shape[-1] <= MOST_COORDINATES
        y = self.product(x if is_precise else x.astype(self.kernel.dtype))
        return self.norm(y if self.bias is None else y + _like(self.bias[...], y))

    def product(self, x: jax.Array) -> jax.Array:
        return times(x, self.kernel[...])

    def split(self, x: jax.Array, count: int) -> list[jax.Array]:
        """Return the outputs of a layer without normalisation, as `count` equal parts.

        On a GPU each part is a product of its own, which spares a copy of the outputs and one of their gradient.
        """
        if not current().fewest_passes:
            return jnp.split(self(x), count, -1)
        # Without the barrier, XLA would join the parts' gradients anew in each of the optimiser's kernels.
        kernels = jnp.split(jax.lax.optimization_barrier(self.kernel[...]), count, -1)
        parts = [times(x.astype(kernel.dtype), kernel) for kernel in kernels]
        if self.bias is None:
            return parts
        return [y + _like(bias, y) for y, bias in zip(parts, jnp.split(self.bias[...], count), strict=True)]


class Conv(Dense):
    """A `Dense` layer whose product is a convolution. Its `options` are those of `nnx.Conv`."""

    def __init__(self, *dense: Any, **options: Any) -> None:
        super().__init__(*dense)
        self.options = tuple(options.items())

    def product(self, x: jax.Array) -> jax.Array:
        *window, _, n_out = self.kernel.shape
        if x.ndim != len(window) + 2:
            raise InputError(
                f"a convolution with kernel_size={tuple(window)} takes (batch, {len(window)} spatial "
                f"{'axes' if window[1:] else 'axis'}, channels), and its input has shape {x.shape}"
            )
        # Linen's layer is a pure function of the kernel, and knows every kind of padding.
        layer = linen.Conv(n_out, window, use_bias=False, parent=None, **dict(self.options))
        # If FSDP left a grouped kernel divided by channels, XLA would send the activations to it.
        kernel = whole(self.kernel[...]) if layer.feature_group_count > 1 else self.kernel[...]
        y: Any = layer.apply({"params": {"kernel": kernel}}, x)
        if not y.size:
            raise InputError(f"a kernel of {tuple(window)} does not fit an input of {x.shape[1:-1]}. Add padding.")
        return y


class Embedding(nnx.Module):
    """A table of rows. With `is_scaled`, a learned factor that starts at sqrt(width) multiplies those looked up."""

    scope = "actbench_tied"
    multiplier = 1.0
    """The factor on the logits of `attend`, which muP sets."""

    def __init__(self, rows: int, width: int, init: Init, key: jax.Array, is_scaled: bool = False) -> None:
        self.table = nnx.Param(init.table(key, (rows, width)))
        self.scale = nnx.Param(jnp.full((), math.sqrt(width), jnp.float32)) if is_scaled else nnx.data(None)

    def __call__(self, indices: jax.Array) -> jax.Array:
        # To sum a table's gradient across devices sends twice its rows.
        sends_rows = device_count() > 1 and jnp.size(indices) < 2 * self.table.shape[0]
        rows = (_rows_of_all_devices if sends_rows else _rows)(self.table[...], indices)
        return rows if self.scale is None else lean(_affine, rows, self.scale[...])

    def attend(self, x: jax.Array) -> jax.Array:
        """Use the table as an output layer, from (..., width) to (..., rows)."""
        with jax.named_scope(self.scope):
            return times(x if self.multiplier == 1 else x * self.multiplier, self.table[...].T)


class Attend(nnx.Module):
    """Attention as an NNX layer for heads of `head_width`, which muP can scale. It is called as `act.attend` is."""

    scope = "actbench_attention"
    multiplier = 1.0

    def __init__(self, head_width: int) -> None:
        self.head_width = head_width

    def __call__(
        self, query: jax.Array, key: jax.Array, value: jax.Array, causal: bool = False, dropout: Dropout | None = None
    ) -> jax.Array:
        if query.shape[-1] != self.head_width:
            raise InputError(
                f"act.attention({self.head_width}) got queries of shape {query.shape}. Give it a head's width."
            )
        with jax.named_scope(self.scope):
            return attend(query if self.multiplier == 1 else query * self.multiplier, key, value, causal, dropout)


def _rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    """Look rows up in float32. The gradient is a long sum, which bfloat16 would round away."""
    return table.astype(jnp.float32)[indices].astype(table.dtype)


@jax.custom_jvp
def _rows_of_all_devices(table: jax.Array, indices: jax.Array) -> jax.Array:
    """Return `_rows`, for whose gradient the devices send each other those of the rows, and each sums them all."""
    return _rows(table, indices)


_rows_of_all_devices.defjvps(lambda change, _, table, indices: whole(_rows(change, whole(indices))), None)


class AlphaDropout(nnx.Module):
    """Dropout that keeps mean 0 and variance 1 (Klambauer et al. 2017): dropped units go to the function's floor."""

    def __init__(self, rate: float, rngs: nnx.RngStream) -> None:
        self.rate = rate
        self.deterministic = False
        self.rngs = rngs

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.deterministic:
            return x
        keep, floor = 1 - self.rate, _SELF_NORMALISING_FLOOR
        kept = jnp.where(jax.random.bernoulli(self.rngs(), keep, x.shape), x, floor)
        return (kept - self.rate * floor) * (keep + floor**2 * keep * self.rate) ** -0.5


def times(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """Compute `x @ matrix` on two axes. On more, XLA's CPU backend copies both factors of the matrix's gradient."""
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], matrix.shape[1])


def _like(vector: jax.Array, x: jax.Array) -> jax.Array:
    return jax.lax.broadcast_to_rank(vector, x.ndim).astype(x.dtype)


Observer = Callable[["Site", jax.Array, jax.Array | None], jax.Array]
"""A function that is called in place of a site, with the site and its inputs `z` and `u`.

It returns the site's output, which it gets from `site.apply`, so it can measure or change both input and output.
"""

_observer = contextvars.ContextVar[Observer | None]("observer", default=None)


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Within this context, every site that this thread calls goes through the observer."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def is_observed() -> bool:
    return _observer.get() is not None


class FixedKnob(nnx.Variable):
    """The value of a knob that is not learned. It is state, not a constant, so one program serves every value."""


class LearnedKnob(nnx.Param):
    """The unconstrained number from which a learned knob's value is computed."""


class _Static:
    """Makes an activation hashable, as every attribute in a graph definition must be."""

    def __init__(self, activation: Activation) -> None:
        self.activation = activation

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self.activation == other.activation

    def __hash__(self) -> int:
        return hash(self.activation.definition.name)

    def __repr__(self) -> str:
        return self.activation.definition.name


class Site(nnx.Module):
    """Applies one of an arm's functions, with knobs of this site's own, to arrays whose last axis is the channels."""

    def __init__(self, activation: Activation, knobs: Mapping[str, Any], channels: int, kind: str = HIDDEN) -> None:
        self.kind = kind
        self.static = _Static(activation)
        self.channels = channels
        variables: dict[str, nnx.Variable] = {}
        for name, value in knobs.items():
            start = jnp.asarray(value, jnp.float32)
            if name in activation.learned:
                raw = activation.definition.knobs[name].unconstrain(start)
                variables[name] = LearnedKnob(jnp.full(activation.knob_shape(name, channels), raw))
            else:
                variables[name] = FixedKnob(start)
        self.knobs = nnx.data(variables)

    @property
    def activation(self) -> Activation:
        return self.static.activation

    def knob_values(self) -> dict[str, jax.Array]:
        """Return the values of the knobs that this site holds, as the activation takes them."""
        ranges = self.activation.definition.knobs
        return {
            name: ranges[name].constrain(knob[...]) if name in self.activation.learned else knob[...]
            for name, knob in self.knobs.items()
        }

    def function(self, z: jax.Array, u: jax.Array | None = None) -> jax.Array:
        """Evaluate the activation at this site's knobs, outside the model. Without `u`, a gated unit gives its gate."""
        return self._at(z, u, self.knob_values())

    def _at(self, z: jax.Array, u: jax.Array | None, knobs: dict[str, jax.Array]) -> jax.Array:
        return self.activation(z, u, **knobs)

    def __call__(self, z: jax.Array, u: jax.Array | None = None) -> jax.Array:
        activation = self.activation
        if z.shape[-1:] != (self.channels,) and (activation.per_channel or activation.definition.kind == "vector"):
            made = "act" if self.kind == HIDDEN else f"act.{self.kind}"
            raise InputError(
                f"{made}({self.channels}) got an input of shape {z.shape}. Give it the size of the last axis."
            )
        return (_observer.get() or Site.apply)(self, z, u)

    def apply(self, z: jax.Array, u: jax.Array | None = None) -> jax.Array:
        """Compute the site's output as a part of the model, without calling an observer."""
        with jax.named_scope(f"{SITE_SCOPE}_{self.kind}"):
            return lean(lambda *inputs: self._at(*inputs), z, u, self.knob_values())


class Unit(nnx.Module):
    """A projection and its activation: f(gate(x)), or f(gate(x), value(x)) if the activation is gated."""

    def __init__(self, gate: nnx.Module, site: Site, value: nnx.Module | None) -> None:
        self.gate = gate
        self.site = site
        self.value = nnx.data(value)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.site(self.gate(x), None if self.value is None else self.value(x))


class FunctionNorm(nnx.Module):
    """Takes the place of a normalisation, as DyT does: scale * f(x) + bias, with both learned for each channel."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.scale = nnx.Param(jnp.ones(site.channels, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(site.channels, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        return lean(_affine, self.site(x), self.scale[...], self.bias[...])


def _affine(x: jax.Array, scale: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """Compute `scale * x + bias` in float32, since the gradients of both are long sums."""
    y = x.astype(jnp.float32)
    y = y * _like(scale, y)
    return (y if bias is None else y + _like(bias, y)).astype(x.dtype)


class Gate(nnx.Module):
    """Multiplies `y` by f(x W), element by element. Without a function it has no weights, and returns `y`."""

    def __init__(self, projection: Dense | None = None, site: Site | None = None) -> None:
        self.projection, self.site = nnx.data(projection), nnx.data(site)

    def __call__(self, y: jax.Array, x: jax.Array) -> jax.Array:
        if self.projection is None or self.site is None:
            return y
        if y.shape != (shape := (*x.shape[:-1], self.site.channels)):
            raise InputError(f"act.gate gives shape {shape}, and got {y.shape} to multiply. Call it as gate(y, x).")
        return y * self.site(self.projection(x))


class Fixed(nnx.Module):
    """A model's own function at a site that the arm leaves as it is."""

    def __init__(self, function: Callable[[jax.Array], jax.Array]) -> None:
        self.function = function

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.function(x)


class Blocks(nnx.List):
    """A model's declared blocks, which are called in turn. `first` is the first one's number in the whole model."""

    def __init__(self, blocks: Iterable[Any], first: int) -> None:
        super().__init__(blocks)
        self.first = first

    def __call__(self, x: Any, *args: Any, **keywords: Any) -> Any:
        return through_blocks(self, self.first, x, *args, **keywords)


def through_blocks(blocks: Iterable[Any], first: int, x: Any, /, *args: Any, **keywords: Any) -> Any:
    """Pass `x` through the blocks in turn, with the same further arguments, and mark each in the traced program."""
    for number, block in enumerate(blocks, first):
        with jax.named_scope(f"{BLOCK_SCOPE}_{number}"):
            x = block(x, *args, **keywords)
    return x


_IN_TRAINING = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def mode_keywords(names: Iterable[str], train: bool) -> dict[str, Any]:
    """Return the value, in training or in evaluation, of each of these argument names that selects the mode."""
    return {name: _IN_TRAINING[name] == train for name in names if name in _IN_TRAINING}


def call_parameters(module: Any) -> list[str]:
    """Return the names that a module's call takes. `nnx.Sequential` takes `rngs` without naming it."""
    handed_on = ["rngs"] if type(module).__call__ is nnx.Sequential.__call__ else []
    return [*inspect.signature(module.__call__).parameters, *handed_on]
