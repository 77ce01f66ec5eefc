"""`act`: what every model, built in or not, makes its sites from."""

import collections
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from flax import nnx
from jax.extend.core import get_opaque_trace_state

from actbench.activations import Activation
from actbench.errors import InputError
from actbench.models.init import Init, Place
from actbench.models.kernels import attend, rotary
from actbench.models.layers import EPSILON, AlphaDropout, Conv, Dense, Embedding, Identity, Site, Unit, norm_layer

Maker = Callable[[jax.Array], nnx.Module]
"""Makes a layer from a key."""


@dataclass
class Usage:
    """What a model took from `act`."""

    projections: int = 0
    alpha_dropout: bool = False
    consumed_widths: set[int] = field(default_factory=set)
    """Of the sites whose outputs a projection consumes."""


class Act:
    """Makes the layers that depend on the arm or on the study's initialisation rule.

    A layer's draws depend on the seed and on its place in the order of making, never on the arm or on `rngs`.

    Every projection takes these keywords:

    - `bias`, also spelled `use_bias`;
    - `norm`: "batch", "layer" or "rms", between the projection and its activation;
    - `activated`: whether its input is an activation's output, which decides the scale of its weights. Left out, it is
      true if a site has been made since the last plain projection: right for a model built from input to output;
    - `scale`: a factor on its initial weights;
    - `rngs`: a stream to draw from instead, and in Linen `name`.
    """

    attend = staticmethod(attend)
    rotary = staticmethod(rotary)

    def __init__(
        self, activation: Activation, knobs: Mapping[str, Any], init: Init, keys: Mapping[str, jax.Array], axes: int
    ) -> None:
        self.usage = Usage()
        self._activation = activation
        self._knobs = knobs
        self._init = init
        self._keys = keys
        self._axes = axes
        self._drawn: collections.Counter[str] = collections.Counter()
        self._latest_site: int | None = None
        self._trace: Any = get_opaque_trace_state()
        self._mapped: list[tuple[Maker, Callable[[], jax.Array]]] = []

    def __call__(self, channels: int, **common: Any) -> Any:
        """A bare site."""
        if getattr(channels, "ndim", 0):
            raise InputError("act(n) takes a number of channels and returns a layer. Write act(x.shape[-1])(x).")
        if self._activation.gated:
            raise InputError("a bare site, act(n), cannot hold a gated activation. Use act.dense or act.conv.")
        self._latest_site = operator.index(channels)
        return self._layer(lambda _: Site(self._activation, self._knobs, int(channels)), "site", **common)

    def dense(self, n_in: int, n_out: int, **keywords: Any) -> Any:
        """A projection and its activation, gated or not."""
        return self._projection(Dense, (), n_in, n_out, True, **keywords)

    def linear(self, n_in: int, n_out: int, **keywords: Any) -> Any:
        """A projection with no activation, such as an output layer."""
        return self._projection(Dense, (), n_in, n_out, False, **keywords)

    def conv(self, n_in: int, n_out: int, kernel_size: int | Sequence[int], strides: Any = 1, **keywords: Any) -> Any:
        """A convolution and its activation, gated or not.

        `padding`, `kernel_dilation` and `feature_group_count` are as in `nnx.Conv`. A single `kernel_size` stands for
        every spatial axis of the data.
        """
        return self._convolution(n_in, n_out, kernel_size, strides, True, **keywords)

    def linear_conv(
        self, n_in: int, n_out: int, kernel_size: int | Sequence[int], strides: Any = 1, **keywords: Any
    ) -> Any:
        """A convolution with no activation."""
        return self._convolution(n_in, n_out, kernel_size, strides, False, **keywords)

    def embedding(self, rows: int, width: int, **common: Any) -> Any:
        """A table that is called with integers."""
        return self._layer(functools.partial(Embedding, rows, width, self._init), "params", **common)

    def norm(
        self,
        kind: str | None,
        channels: int,
        bias: bool = True,
        *,
        epsilon: float = EPSILON,
        positions: int | None = None,
        **common: Any,
    ) -> Any:
        """A normalisation by its name, which may be "none".

        A causal model gives its context as `positions`, so that batch normalisation shows no position its future.
        """
        return self._layer(lambda _: norm_layer(kind, channels, bias, positions, epsilon), "norm", **common)

    def dropout(self, rate: float, *, plain: bool = False, **common: Any) -> Any:
        """Dropout of the kind that suits the activation's output, or `plain` for any other place."""
        alpha = bool(rate) and not plain and self._activation.definition.recipe.alpha_dropout
        self.usage.alpha_dropout |= alpha

        def make(key: jax.Array) -> nnx.Module:
            if not rate:
                return Identity()
            stream = nnx.RngStream(key, tag="dropout")
            if alpha:
                return AlphaDropout(rate, stream)
            layer = nnx.Dropout(rate)
            layer.rngs = stream
            return layer

        return self._layer(make, "dropout", **common)

    def finish(self, module: nnx.Module) -> None:
        """End the building of an NNX model. Under `vmap` a stack of layers got one key, so each now gets its own."""
        self._trace = None
        for _, layer in list(nnx.iter_graph(module)) if self._mapped else ():
            if isinstance(layer, nnx.Module) and (number := vars(layer).pop("mapped_as", None)) is not None:
                make, key = self._mapped[number]
                _draw_apart(layer, make, key())

    def _convolution(
        self,
        n_in: int,
        n_out: int,
        kernel_size: Any,
        strides: Any,
        has_site: bool,
        padding: Any = "SAME",
        kernel_dilation: Any = 1,
        feature_group_count: int = 1,
        **keywords: Any,
    ) -> Any:
        window = tuple(kernel_size) if isinstance(kernel_size, Sequence) else (kernel_size,) * self._axes
        options = {"strides": strides, "padding": padding, "kernel_dilation": kernel_dilation}
        kind = functools.partial(Conv, feature_group_count=feature_group_count, **_frozen(options))
        return self._projection(kind, window, n_in // feature_group_count, n_out, has_site, **keywords)

    def _projection(
        self,
        kind: Callable[..., Dense],
        window: tuple[int, ...],
        n_in: int,
        n_out: int,
        has_site: bool,
        bias: bool = True,
        use_bias: bool = True,
        norm: str | None = None,
        activated: bool | None = None,
        scale: float = 1.0,
        rngs: nnx.Rngs | None = None,
        name: str | None = None,
    ) -> Any:
        after_site = self._latest_site if activated is None else (self._latest_site or n_in) if activated else None
        place, shape = Place(after_site, has_site, scale), (*window, int(n_in), int(n_out))
        self._latest_site = shape[-1] if has_site else None
        self.usage.projections += 1
        self.usage.consumed_widths |= {after_site} if after_site else set()

        def make(key: jax.Array) -> nnx.Module:
            def project(key: jax.Array) -> Dense:
                return kind(shape, self._init, place, key, bias and use_bias, norm)

            if not has_site:
                return project(key)
            value = project(jax.random.fold_in(key, 2)) if self._activation.gated else None
            return Unit(project(key), Site(self._activation, self._knobs, shape[-1]), value)

        return self._layer(make, "params", rngs, name)

    def _layer(self, make: Maker, stream: str, rngs: nnx.Rngs | None = None, name: str | None = None) -> Any:
        """The layer as the model's framework needs it. A stream that has no key is for layers that draw nothing."""
        if self._trace is None:
            raise InputError("an NNX model must make its layers from `act` when it is built, not when it is called")
        if stream not in self._keys:
            return make(self._keys["params"])
        if rngs is not None:
            return make(rngs[stream]())
        key = functools.partial(jax.random.fold_in, self._keys[stream], self._drawn[stream])
        self._drawn[stream] += 1
        layer: Any = make(key())
        if get_opaque_trace_state() != self._trace:
            layer.mapped_as = len(self._mapped)
            self._mapped.append((make, key))
        return layer


def _draw_apart(layer: nnx.Module, make: Maker, key: jax.Array) -> None:
    """Draw a stack of copies of a layer again, each from its own key."""

    def draw(key: jax.Array) -> nnx.State:
        return nnx.state(make(key))

    stacked, single = jax.tree.leaves(nnx.state(layer)), jax.tree.leaves(jax.eval_shape(draw, key))
    copies = stacked[0].shape[: stacked[0].ndim - single[0].ndim] if single else ()
    if any(many.shape != copies + one.shape for many, one in zip(stacked, single, strict=True)):
        raise InputError("a layer from `act` is stacked along an inner axis. Give it the mapped stream: rngs=rngs.")
    if copies:
        mapped = functools.reduce(lambda function, _: jax.vmap(function), copies, draw)
        nnx.update(layer, mapped(jax.random.split(key, copies)))


def _frozen(options: dict[str, Any]) -> dict[str, Any]:
    """A graph definition hashes its attributes, so lists become tuples."""

    def freeze(value: Any) -> Any:
        return tuple(map(freeze, value)) if isinstance(value, list | tuple) else value

    return {name: freeze(value) for name, value in options.items()}
