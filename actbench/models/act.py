"""`act`, the factory from which every model, built in or a user's, makes its layers and declares its structure."""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from jax.extend.core import get_opaque_trace_state

from actbench.activations.assignment import GATE, HIDDEN, NORM, ROUTER
from actbench.errors import InputError, unknown
from actbench.models.experts import BALANCE, Experts, Mixture, RoutedSite
from actbench.models.init import Init, Wiring
from actbench.models.kernels import attend, rotary
from actbench.models.layers import (
    EPSILON,
    NORMS,
    AlphaDropout,
    Attend,
    Blocks,
    Conv,
    Dense,
    Embedding,
    Fixed,
    FunctionNorm,
    Gate,
    Identity,
    Norm,
    Unit,
)
from actbench.models.penalties import penalty
from actbench.models.placement import Placed, Placement
from actbench.models.structure import DeclaredSite, Structure

Maker = Callable[[jax.Array], nnx.Module]
"""A function that makes a layer from a PRNG key."""
_LAST_KEY = 2**31 - 1


class Act:
    """A model's builder receives `act`, which makes the layers that depend on the activation or on `init`.

    A layer's random draws depend on the seed and on how many layers were made before it, never on the arm or on the
    model's own `rngs`. Each layer takes exactly one key, so a gated arm's second projection shifts no later draw. A
    gate's key comes from a stream of its own.

    Every projection (`dense`, `linear`, `head`, `conv` and `linear_conv`) takes these keywords:

    - `bias`, also spelled `use_bias`.
    - `norm`: "batch", "layer" or "rms", which is applied between the projection and its activation.
    - `activated`: whether its input is an activation's output, which decides the scale of its weights. By default that
      is so if a site has been made since the last plain projection, which suits a model built from input to output.
    - `scale`: a factor on its initial weights.
    - `rngs`: a stream to draw from instead, and in Linen `name`. These two are the `**common` of the other layers.

    Attributes:
        structure: What the model has declared so far.
    """

    attend = staticmethod(attend)
    attention = Attend
    rotary = staticmethod(rotary)
    penalty = staticmethod(penalty)

    def __init__(self, placement: Placement, keys: Mapping[str, jax.Array], axes: int, is_language: bool) -> None:
        """`keys` has a key for "params" and one for "dropout". `axes` is the number of the data's spatial axes."""
        self.structure = Structure()
        self._placement = placement
        self._init = placement.init
        self._keys = keys
        self._axes = axes
        self._is_language = is_language
        self._drawn: collections.Counter[tuple[str, bool]] = collections.Counter()
        self._latest_site: int | None = None
        self._latest_hidden: Placed | None = None
        self._block: int | None = None
        self._is_block_mapped = False
        self._trace: Any = get_opaque_trace_state()
        self._mapped: list[tuple[Maker, Callable[[], jax.Array]]] = []

    def __call__(self, channels: int, **common: Any) -> Any:
        """Make a bare hidden site, which applies the activation to an array of shape `(..., channels)`."""
        if getattr(channels, "ndim", 0):
            raise InputError("act(n) takes a number of channels and returns a layer. Write act(x.shape[-1])(x).")
        placed = self._hidden(channels)
        if placed.activation.gated:
            raise InputError("a bare site, act(n), cannot hold a gated activation. Use act.dense or act.conv.")
        self._latest_site = placed.channels
        return self._layer(lambda _: placed.site(), "site", **common)

    def dense(self, n_in: int, n_out: int, **keywords: Any) -> Any:
        """Make a projection and its activation, gated or not, from `(..., n_in)` to `(..., n_out)`."""
        return self._projection(Dense, (), n_in, n_out, True, **keywords)

    def linear(self, n_in: int, n_out: int, **keywords: Any) -> Any:
        """Make a projection with no activation, from `(..., n_in)` to `(..., n_out)`."""
        return self._projection(Dense, (), n_in, n_out, False, **keywords)

    def head(self, n_in: int, n_out: int, **keywords: Any) -> Any:
        """Make the output layer. This `linear` from `n_in` to `n_out` declares all other matrices hidden ones."""
        self.structure.has_head = True
        return self.linear(n_in, n_out, is_head=True, **keywords)

    def conv(self, n_in: int, n_out: int, kernel_size: int | Sequence[int], strides: Any = 1, **keywords: Any) -> Any:
        """Make a convolution and its activation, gated or not, on arrays of shape (batch, *positions, channels).

        Args:
            n_in: The input's channels.
            n_out: The output's channels.
            kernel_size: The window's size along each spatial axis. A single number stands for all axes of the data.
            strides: As in `nnx.Conv`.
            **keywords: `padding`, `kernel_dilation` and `feature_group_count` as in `nnx.Conv`, and those of any
                projection.
        """
        return self._convolution(n_in, n_out, kernel_size, strides, True, **keywords)

    def linear_conv(
        self, n_in: int, n_out: int, kernel_size: int | Sequence[int], strides: Any = 1, **keywords: Any
    ) -> Any:
        """Make a convolution with no activation. `n_in`, `n_out`, `kernel_size` and `strides` are as in `conv`."""
        return self._convolution(n_in, n_out, kernel_size, strides, False, **keywords)

    def embedding(self, rows: int, width: int, *, head: bool = False, stream: bool = True, **common: Any) -> Any:
        """Make a table that maps integers below `rows`, in an array of any shape, to vectors of that `width`.

        With `head`, the model declares that the table's `attend` is its output layer. `stream` says that the rows go
        into the residual stream. In a language model whose norms the arm replaces, nothing else would bring them to
        unit size, so they get a learned factor, as in DyT's Llama.
        """
        self.structure.has_head |= head
        is_scaled = stream and self._is_language and NORM in self._placement.assignment.functions
        return self._layer(
            functools.partial(Embedding, rows, width, self._init, is_scaled=is_scaled), "params", **common
        )

    def norm(
        self,
        kind: str | None,
        channels: int,
        bias: bool = True,
        *,
        epsilon: float = EPSILON,
        positions: int | None = None,
        site: bool = True,
        **common: Any,
    ) -> Any:
        """Make a normalisation of the last axis. It is a norm site, which an arm may give to a function such as `dyt`.

        Args:
            kind: "batch", "layer", "rms", or "none" for the identity.
            channels: The size of the last axis.
            bias: Whether a learned shift follows the gain. RMS normalisation has none.
            epsilon: The number that is added to the variance.
            positions: A causal model's context. Batch statistics are then kept apart for each position, so that none
                sees a later one.
            site: False keeps the normalisation in every arm.
            **common: `rngs`, and in Linen `name`.
        """
        make = self._norm(kind, channels, bias, positions, epsilon, site)
        return self._layer(lambda _: make(), "norm", **common)

    def gate(self, n_in: int, n_out: int, *, bias: bool = False, **common: Any) -> Any:
        """Make a gate site, which is called as `gate(y, x)` on arrays of shapes `(..., n_out)` and `(..., n_in)`.

        It returns `y * f(x W)` in an arm that has a gate f. In any other it has no weights, and returns `y`.
        With `bias`, the projection `x W` has a bias.
        """
        placed, shape = self._place(GATE, n_out), (int(n_in), int(n_out))

        def make(key: jax.Array) -> nnx.Module:
            return Gate(Dense(shape, self._init, Wiring(None, False), key, bias), placed.site()) if placed else Gate()

        return self._layer(make, "params", is_apart=True, **common)

    def router(self, experts: int, default: Callable[[jax.Array], jax.Array] = jax.nn.softmax, **common: Any) -> Any:
        """Make a router site, which scores logits of shape `(..., experts)` with the arm's function or `default`."""
        placed = self._place(ROUTER, experts)
        return self._layer(lambda _: placed.site() if placed else Fixed(default), "site", **common)

    def experts(
        self,
        width: int,
        hidden: int,
        experts: int,
        active: int,
        balance: float = BALANCE,
        *,
        bias: bool = False,
        scale: float = 1.0,
        **common: Any,
    ) -> Any:
        """Make a mixture of experts from (..., width) to (..., width), with a hidden site and a router site.

        Args:
            width: The size of a token.
            hidden: The width of each expert, which is a `dense` layer followed by a `linear` one.
            experts: The number of experts.
            active: The number of those that each token meets. No token is dropped.
            balance: The weight of the balance loss, which the layer adds to the training loss as a penalty.
            bias: Whether the experts have biases.
            scale: A factor on the initial weights of each expert's last projection.
            **common: `rngs`, and in Linen `name`.
        """
        width, hidden, experts, active = map(operator.index, (width, hidden, experts, active))
        mixture = Mixture(width, hidden, experts, active, balance, bias, scale)
        router, placed = self._place(ROUTER, experts), self._hidden(hidden)
        self._latest_site = None
        self.structure.projections += 3
        self.structure.consumed_widths.add(hidden)

        def make(key: jax.Array) -> nnx.Module:
            site = RoutedSite(placed.activation, placed.knobs, mixture)
            return Experts(site, router.site() if router else None, placed.init, self._init, key)

        return self._layer(make, "params", **common)

    def dropout(self, rate: float, *, plain: bool = False, **common: Any) -> Any:
        """Make the kind of dropout that suits the latest activation, at this `rate`.

        Give `plain=True` where it follows no activation.
        """
        activation = self._latest_hidden.activation if self._latest_hidden else self._placement.assignment.hidden[0]
        alpha = bool(rate) and not plain and activation.definition.recipe.alpha_dropout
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
        first, blocks = self.structure.blocks, []
        self.structure.blocks += depth
        for index in range(depth):
            with self._inside(first + index):
                blocks.append(make(index))
        return self._in_turn(blocks, first)

    def finish(self, module: nnx.Module) -> None:
        """End the building of an NNX model.

        Layers that were made under `vmap` all got the same key, so each copy is now drawn again from its own.
        """
        self._trace = None
        for _, layer in list(nnx.iter_graph(module)) if self._mapped else ():
            if isinstance(layer, nnx.Module) and (number := vars(layer).pop("mapped_as", None)) is not None:
                make, key = self._mapped[number]
                _draw_apart(layer, make, key())

    @contextlib.contextmanager
    def _inside(self, block: int) -> Iterator[None]:
        """Within this context, the sites that are declared lie in this block."""
        outer = self._block, self._is_block_mapped
        self._block, self._is_block_mapped = block, get_opaque_trace_state() != self._trace
        try:
            yield
        finally:
            self._block, self._is_block_mapped = outer

    def _is_unordered(self) -> bool:
        """Whether the place in the depth of a site that is declared now cannot be known."""
        return get_opaque_trace_state() != self._trace if self._block is None else self._is_block_mapped

    def _place(self, name: str, channels: int) -> Placed | None:
        """Declare a site, and return the function that the arm puts there, if it has one."""
        site = DeclaredSite(name, operator.index(channels), self._block, self._is_unordered())
        self.structure.sites.append(site)
        return self._placement.place(site)

    def _hidden(self, channels: int) -> Placed:
        """Declare a hidden site, for which every arm has a function."""
        self._latest_hidden = self._place(HIDDEN, channels)
        assert self._latest_hidden is not None
        return self._latest_hidden

    def _norm(
        self,
        kind: str | None,
        channels: int,
        bias: bool,
        positions: int | None = None,
        epsilon: float = EPSILON,
        is_site: bool = True,
    ) -> Callable[[], nnx.Module]:
        """Declare a normalisation, and return a function that makes it, or the layer that takes its place."""
        if kind is None or kind == "none":
            return Identity
        if kind not in NORMS:
            raise unknown("norm", str(kind), NORMS)
        if placed := self._place(NORM, channels) if is_site else None:
            return lambda: FunctionNorm(placed.site())
        return lambda: Norm(kind, channels, bias, positions, epsilon)

    def _init_between(self, consumed: Placed | None, fed: Placed | None) -> Init:
        """Return the rule for the weights between two hidden sites, which `layers(...)` may give different rules.

        Weights are scaled for the activation that they consume, unless they feed one whose recipe prescribes them.
        """
        if fed and (consumed is None or fed.activation.definition.recipe.init):
            return fed.init
        return consumed.init if consumed else self._init

    def _in_turn(self, blocks: list[Any], first: int) -> Any:
        return Blocks(blocks, first)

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
        strides, padding, dilation = _frozen((strides, padding, kernel_dilation))
        options = {"strides": strides, "padding": padding, "kernel_dilation": dilation}
        kind = functools.partial(Conv, feature_group_count=feature_group_count, **options)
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
        is_head: bool = False,
        rngs: nnx.Rngs | None = None,
        name: str | None = None,
    ) -> Any:
        after_site = self._latest_site if activated is None else (self._latest_site or n_in) if activated else None
        wiring, shape = Wiring(after_site, has_site, scale, is_head), (*window, int(n_in), int(n_out))
        consumed = self._latest_hidden if after_site else None
        make_norm = self._norm(norm, shape[-1], bias and use_bias)
        placed = self._hidden(shape[-1]) if has_site else None
        init = self._init_between(consumed, placed)
        self._latest_site = shape[-1] if has_site else None
        self.structure.projections += 1
        self.structure.consumed_widths |= {after_site} if after_site else set()

        def make(key: jax.Array) -> nnx.Module:
            def project(key: jax.Array) -> Dense:
                return kind(shape, init, wiring, key, bias and use_bias, make_norm())

            if placed is None:
                return project(key)
            value = project(jax.random.fold_in(key, 2)) if placed.activation.gated else None
            return Unit(project(key), placed.site(), value)

        return self._layer(make, "params", rngs, name)

    def _layer(
        self, make: Maker, stream: str, rngs: nnx.Rngs | None = None, name: str | None = None, is_apart: bool = False
    ) -> Any:
        """Return the layer in the form that the model's framework needs. A `stream` with no key draws nothing.

        Layers that are `is_apart` are numbered downward from the top, so that no other layer's key depends on them.
        """
        if self._trace is None:
            raise InputError("an NNX model must make its layers from `act` when it is built, not when it is called")
        if stream not in self._keys:
            return make(self._keys["params"])
        if rngs is not None:
            return make(rngs[stream]())
        count = self._drawn[stream, is_apart]
        key = functools.partial(jax.random.fold_in, self._keys[stream], _LAST_KEY - count if is_apart else count)
        self._drawn[stream, is_apart] += 1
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
