"""`act`, the factory from which every model, built in or a user's, makes its layers and declares its structure."""

import collections
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from jax.extend.core import get_opaque_trace_state

from actbench.activations import Activation
from actbench.errors import InputError, unknown
from actbench.models.init import Init, Wiring
from actbench.models.kernels import attend, rotary
from actbench.models.layers import (
    EPSILON,
    AlphaDropout,
    Blocks,
    Conv,
    Dense,
    Embedding,
    Identity,
    Site,
    Unit,
    norm_layer,
)
from actbench.models.structure import HIDDEN, SITE_NAMES, DeclaredSite, Penalized, Structure

Maker = Callable[[jax.Array], nnx.Module]
"""A function that makes a layer from a PRNG key."""


class Act:
    """Makes the layers that depend on the arm's activation or on the study's initialisation rule.

    A layer's random draws depend on the seed and on how many layers were made before it, never on the arm or on the
    model's own `rngs`. Each layer takes exactly one key, so a gated arm's second projection shifts no later draw.

    Every projection (`dense`, `linear`, `head`, `conv` and `linear_conv`) takes these keywords:

    - `bias`, also spelled `use_bias`.
    - `norm`: "batch", "layer" or "rms", which is applied between the projection and its activation.
    - `activated`: whether its input is an activation's output, which decides the scale of its weights. By default that
      is so if a site has been made since the last plain projection, which suits a model built from input to output.
    - `scale`: a factor on its initial weights.
    - `rngs`: a stream to draw from instead. In Linen it also takes `name`.

    Attributes:
        structure: What the model has declared so far.
    """

    attend = staticmethod(attend)
    rotary = staticmethod(rotary)

    def __init__(
        self, activation: Activation, knobs: Mapping[str, Any], init: Init, keys: Mapping[str, jax.Array], axes: int
    ) -> None:
        """`keys` has a key for "params" and one for "dropout". `axes` is the number of the data's spatial axes."""
        self.structure = Structure()
        self._activation = activation
        self._knobs = knobs
        self._init = init
        self._keys = keys
        self._axes = axes
        self._drawn: collections.Counter[str] = collections.Counter()
        self._latest_site: int | None = None
        self._block: int | None = None
        self._trace: Any = get_opaque_trace_state()
        self._mapped: list[tuple[Maker, Callable[[], jax.Array]]] = []

    def __call__(self, channels: int, *, site: str = HIDDEN, **common: Any) -> Any:
        """Make a bare site, which applies the activation to an array of shape (..., channels)."""
        if getattr(channels, "ndim", 0):
            raise InputError("act(n) takes a number of channels and returns a layer. Write act(x.shape[-1])(x).")
        activation = self._declare_site(site, channels)
        if activation.gated:
            raise InputError("a bare site, act(n), cannot hold a gated activation. Use act.dense or act.conv.")
        self._latest_site = operator.index(channels)
        return self._layer(lambda _: Site(activation, self._knobs, int(channels)), "site", **common)

    def dense(self, n_in: int, n_out: int, *, site: str = HIDDEN, **keywords: Any) -> Any:
        """Make a projection and its activation, gated or not, from (..., n_in) to (..., n_out)."""
        return self._projection(Dense, (), n_in, n_out, site, **keywords)

    def linear(self, n_in: int, n_out: int, **keywords: Any) -> Any:
        """Make a projection with no activation, from (..., n_in) to (..., n_out)."""
        return self._projection(Dense, (), n_in, n_out, None, **keywords)

    def head(self, n_in: int, n_out: int, **keywords: Any) -> Any:
        """Make the output layer. It is a `linear` that also declares that every other matrix is a hidden one."""
        self.structure.has_head = True
        return self.linear(n_in, n_out, is_head=True, **keywords)

    def conv(self, n_in: int, n_out: int, kernel_size: int | Sequence[int], strides: Any = 1, **keywords: Any) -> Any:
        """Make a convolution and its activation, gated or not, on arrays of shape (batch, *positions, channels).

        Args:
            n_in: The input's channels.
            n_out: The output's channels.
            kernel_size: The window's size along each spatial axis. A single number stands for all axes of the data.
            strides: As in `nnx.Conv`.
            **keywords: `padding`, `kernel_dilation` and `feature_group_count` as in `nnx.Conv`, `site` as in `dense`,
                and those of any projection.
        """
        return self._convolution(n_in, n_out, kernel_size, strides, **keywords)

    def linear_conv(
        self, n_in: int, n_out: int, kernel_size: int | Sequence[int], strides: Any = 1, **keywords: Any
    ) -> Any:
        """Make a convolution with no activation. The arguments are those of `conv`."""
        return self._convolution(n_in, n_out, kernel_size, strides, site=None, **keywords)

    def embedding(self, rows: int, width: int, *, head: bool = False, **common: Any) -> Any:
        """Make a table that maps integers of any shape to rows of that `width`.

        With `head`, the model declares that the table's `attend` is its output layer.
        """
        self.structure.has_head |= head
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
        """Make a normalisation of the last axis.

        Args:
            kind: "batch", "layer", "rms", or "none" for the identity.
            channels: The size of the last axis.
            bias: Whether a learned shift follows the gain. RMS normalisation has none.
            epsilon: The number that is added to the variance.
            positions: A causal model's context. Batch statistics are then kept apart for each position, so that none
                sees a later one.
            **common: `rngs`, and in Linen `name`.
        """
        return self._layer(lambda _: norm_layer(kind, channels, bias, positions, epsilon), "norm", **common)

    def dropout(self, rate: float, *, plain: bool = False, **common: Any) -> Any:
        """Make dropout of the kind that suits the activation's output. Give `plain` where it follows no activation."""
        alpha = bool(rate) and not plain and self._activation.definition.recipe.alpha_dropout
        self.structure.alpha_dropout |= alpha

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

    def blocks(self, depth: int, make: Callable[[int], Any]) -> Any:
        """Make a model's repeated blocks. Under `train.remat`, only what passes from one to the next is kept.

        Args:
            depth: The number of blocks.
            make: Is called with each index from 0 on, and returns that block as a module.

        Returns:
            A module that passes its first argument through the blocks in turn. Each block gets any further arguments.
        """
        outer, first, blocks = self._block, self.structure.blocks, []
        self.structure.blocks += depth
        for index in range(depth):
            self._block = first + index
            blocks.append(make(index))
        self._block = outer
        return self._in_turn(blocks, first)

    @staticmethod
    def penalized(outputs: jax.Array, /, **penalties: jax.Array) -> Penalized:
        """Wrap a model's outputs with scalars, such as `balance=...`, that are added to the training loss only."""
        return Penalized(outputs, penalties)

    def finish(self, module: nnx.Module) -> None:
        """End the building of an NNX model.

        Layers that were made under `vmap` all got the same key, so each copy is now drawn again from its own.
        """
        self._trace = None
        for _, layer in list(nnx.iter_graph(module)) if self._mapped else ():
            if isinstance(layer, nnx.Module) and (number := vars(layer).pop("mapped_as", None)) is not None:
                make, key = self._mapped[number]
                _draw_apart(layer, make, key())

    def _declare_site(self, name: str, channels: int) -> Activation:
        """Note a site in the model's structure, and return the activation that the arm puts there."""
        if name not in SITE_NAMES:
            raise unknown("site", str(name), SITE_NAMES)
        self.structure.sites.add(DeclaredSite(name, operator.index(channels), self._block))
        return self._activation

    def _in_turn(self, blocks: list[Any], first: int) -> Any:
        return Blocks(blocks, first)

    def _convolution(
        self,
        n_in: int,
        n_out: int,
        kernel_size: Any,
        strides: Any,
        site: str | None = HIDDEN,
        padding: Any = "SAME",
        kernel_dilation: Any = 1,
        feature_group_count: int = 1,
        **keywords: Any,
    ) -> Any:
        window = tuple(kernel_size) if isinstance(kernel_size, Sequence) else (kernel_size,) * self._axes
        strides, padding, dilation = _frozen((strides, padding, kernel_dilation))
        options = {"strides": strides, "padding": padding, "kernel_dilation": dilation}
        kind = functools.partial(Conv, feature_group_count=feature_group_count, **options)
        return self._projection(kind, window, n_in // feature_group_count, n_out, site, **keywords)

    def _projection(
        self,
        kind: Callable[..., Dense],
        window: tuple[int, ...],
        n_in: int,
        n_out: int,
        site: str | None,
        bias: bool = True,
        use_bias: bool = True,
        norm: str | None = None,
        activated: bool | None = None,
        scale: float = 1.0,
        is_head: bool = False,
        rngs: nnx.Rngs | None = None,
        name: str | None = None,
    ) -> Any:
        after_site = self._latest_site if activated is None else (self._latest_site or n_in) if activated else None
        wiring, shape = Wiring(after_site, site is not None, scale, is_head), (*window, int(n_in), int(n_out))
        activation = None if site is None else self._declare_site(site, shape[-1])
        self._latest_site = None if site is None else shape[-1]
        self.structure.projections += 1
        self.structure.consumed_widths |= {after_site} if after_site else set()

        def make(key: jax.Array) -> nnx.Module:
            def project(key: jax.Array) -> Dense:
                return kind(shape, self._init, wiring, key, bias and use_bias, norm)

            if activation is None:
                return project(key)
            value = project(jax.random.fold_in(key, 2)) if activation.gated else None
            return Unit(project(key), Site(activation, self._knobs, shape[-1]), value)

        return self._layer(make, "params", rngs, name)

    def _layer(self, make: Maker, stream: str, rngs: nnx.Rngs | None = None, name: str | None = None) -> Any:
        """Return the layer in the form that the model's framework needs. A `stream` with no key draws nothing."""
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
    """Draw each copy in a stack of layers again, from a key of its own."""

    def draw(key: jax.Array) -> nnx.State:
        return nnx.state(make(key))

    stacked, single = jax.tree.leaves(nnx.state(layer)), jax.tree.leaves(jax.eval_shape(draw, key))
    copies = stacked[0].shape[: stacked[0].ndim - single[0].ndim] if single else ()
    if any(many.shape != copies + one.shape for many, one in zip(stacked, single, strict=True)):
        raise InputError("a layer from `act` is stacked along an inner axis. Give it the mapped stream: rngs=rngs.")
    if copies:
        mapped = functools.reduce(lambda function, _: jax.vmap(function), copies, draw)
        nnx.update(layer, mapped(jax.random.split(key, copies)))


def _frozen(value: Any) -> Any:
    """Turn lists into tuples at any depth, because a graph definition hashes its attributes."""
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
