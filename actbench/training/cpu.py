"""Optimisations for the CPU, which change only speed and rounding. `execution.cpu_optimizations` switches them off.

`CpuBackend`, at the end, applies the three that are defined before it:

- Convolutions become patches and a matrix product. XLA's own are several times slower inside a loop, and slower still
  under `vmap`.
- Some weight gradients are transposed into the forms that XLA's kernels are fast at.
- An elementwise optimiser runs on a few long vectors in place of many small arrays.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from actbench.models import Tree
from actbench.models.kernels import Kernels, in_memory
from actbench.models.layers import times
from actbench.models.rewriting import Rewrite, replacing_convolutions
from actbench.training.compiling import Backend, Loop
from actbench.training.optimizers import Optimizer, Recipe
from actbench.training.step import Learner, TrainState, train_step
from actbench.training.workload import Workload

Sizes = tuple[int, ...]


def patches(x: jax.Array, window: Sizes, strides: Sizes, dilations: Sizes) -> jax.Array:
    """Map (batch, *positions, channels) to (batch, *windows, taps * channels). A tap is one position in a window."""
    cut = functools.partial(_cut, window=window, strides=strides, dilations=dilations)
    if max(strides, default=1) == 1 or not jax.eval_shape(cut, x).size:
        return cut(x)
    shape = x.shape

    def add_up(_: None, gradient: jax.Array) -> tuple[jax.Array]:
        """Sum the gradients of the taps that read each position. Autodiff would pad every slice, which is slow."""
        taps = gradient.reshape(shape[0], -1, shape[-1])
        found = [
            jnp.where((row >= 0)[None, :, None], taps.at[:, row.clip(0)].get(mode="promise_in_bounds"), 0)
            for row in _readers(shape[1:-1], window, strides, dilations)
        ]
        return (functools.reduce(jnp.add, found).reshape(shape),)

    strided = jax.custom_vjp(lambda x: cut(x))
    strided.defvjp(lambda x: (cut(x), None), add_up)
    return strided(x)


def _cut(x: jax.Array, window: Sizes, strides: Sizes, dilations: Sizes) -> jax.Array:
    """Cut the windows one axis at a time, so that a window of 7 by 7 takes 14 slices and not 49."""
    for axis in reversed(range(len(window))):
        x = _windows(x, axis + 1, window[axis], strides[axis], dilations[axis])
    return x


def _windows(x: jax.Array, axis: int, size: int, stride: int, dilation: int) -> jax.Array:
    """Return every window along one axis, with its taps side by side in the last axis."""
    count = max(0, (x.shape[axis] - (size - 1) * dilation - 1) // stride + 1)
    if not count:
        return jnp.zeros((*x.shape[:axis], 0, *x.shape[axis + 1 : -1], size * x.shape[-1]), x.dtype)
    span = (count - 1) * stride + 1
    taps = [jax.lax.slice_in_dim(x, tap * dilation, tap * dilation + span, stride, axis) for tap in range(size)]
    return jnp.concatenate(taps, axis=-1)


def _readers(sides: Sizes, window: Sizes, strides: Sizes, dilations: Sizes) -> np.ndarray:
    """Return a table whose column for each position lists the indices of the taps that read it, padded with -1."""
    positions = np.arange(math.prod(sides)).reshape(sides)
    spans = tuple((size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True))
    steps = tuple(slice(None, None, step) for step in (*strides, *dilations))
    read = np.lib.stride_tricks.sliding_window_view(positions, spans)[steps].ravel()
    taps = np.argsort(read, kind="stable")
    ranks = np.arange(len(taps)) - np.searchsorted(read[taps], read[taps])
    table = np.full((ranks.max() + 1, positions.size), -1, np.int32)
    table[ranks, read[taps]] = taps
    return table


_FEW_TAPS = 16
_WIDE_WINDOW, _ENOUGH_COLUMNS, _LONGEST_TILE = 5, 24, 8
_LONGEST_BAND = 160
"""A banded matrix takes work in proportion to the length of a row, and on longer rows more than patches do."""


def by_patches(lhs: jax.Array, rhs: jax.Array, **conv: Any) -> jax.Array:
    """Compute `lax.conv_general_dilated` with these parameters, as the input's patches times the kernel."""
    if conv["batch_group_count"] != 1:  # Only the gradient of a grouped convolution has them.
        return jax.lax.conv_general_dilated_p.bind(lhs, rhs, **conv)
    (batch, channel, *spatial), (out, feature, *window), out_spec = conv["dimension_numbers"]
    x, kernel = lhs.transpose(batch, *spatial, channel), rhs.transpose(*window, feature, out)
    padding = [(*ends, gap - 1) for ends, gap in zip(conv["padding"], conv["lhs_dilation"], strict=True)]
    *_, per_group, n_out = kernel.shape
    groups, options = conv["feature_group_count"], {"precision": conv["precision"]}
    options["preferred_element_type"] = conv["preferred_element_type"] or lhs.dtype
    if spatial and 1 == per_group < groups == n_out and 0 < x.shape[-2] <= _LONGEST_BAND:
        y = _depthwise(x, kernel, padding, conv["window_strides"], conv["rhs_dilation"], options)
        return jnp.moveaxis(y, range(y.ndim), (out_spec[1], out_spec[0], *out_spec[2:]))
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
    is_plain = spatial and groups == 1 and {*conv["window_strides"], *conv["rhs_dilation"]} == {1}
    if is_plain and (tile := _tile(x.shape[-2], kernel.shape)) > 1:
        y = _by_tiles(x, kernel, tile, options)
        return jnp.moveaxis(y, range(y.ndim), (out_spec[0], *out_spec[2:], out_spec[1]))
    x = patches(x, kernel.shape[:-2], conv["window_strides"], conv["rhs_dilation"])
    *positions, _ = x.shape
    if groups == 1 and 0 < x.shape[-1] <= _FEW_TAPS and options["preferred_element_type"] == x.dtype == jnp.float32:
        y = _short_product(x, kernel.reshape(-1, n_out))
    elif groups == 1:
        y = jnp.dot(x.reshape(math.prod(positions), x.shape[-1]), kernel.reshape(-1, n_out), **options)
    else:
        taps = math.prod(kernel.shape[:-2])
        x = x.reshape(math.prod(positions), taps, groups, per_group)
        y = jnp.einsum("ntgi,tigo->ngo", x, kernel.reshape(taps, per_group, groups, -1), **options)
    y = y.reshape(*positions, n_out)
    return jnp.moveaxis(y, range(y.ndim), (out_spec[0], *out_spec[2:], out_spec[1]))


def _tile(length: int, kernel: Sizes) -> int:
    """Return how many neighbouring outputs share a patch, for rows of this padded length. 1 is the plain form.

    A wide window with few output channels, as LeNet has, spends its time on copying patches and not on multiplying.
    """
    *window, size, _, n_out = kernel
    if not window or size < _WIDE_WINDOW or length < size:
        return 1
    tiles = (tile for tile in range(1, _LONGEST_TILE + 1) if (length - size + 1) % tile == 0)
    return next((tile for tile in tiles if tile * n_out >= _ENOUGH_COLUMNS), 1)


def _by_tiles(x: jax.Array, kernel: jax.Array, tile: int, options: dict[str, Any]) -> jax.Array:
    """Convolve (batch, *positions, channels) at a stride of 1, with one patch for `tile` neighbours on the last axis.

    Their windows overlap, so that patch is far smaller than theirs together. The kernel is repeated along a band.
    """
    (*outer, length, channels), (*window, size, _, n_out) = x.shape, kernel.shape
    span, starts = tile + size - 1, range(0, length - size + 1, tile)
    whole = [(0, 0)] * len(window)
    band = jnp.stack([jnp.pad(kernel, [*whole, (at, tile - 1 - at), (0, 0), (0, 0)]) for at in range(tile)], axis=-2)
    rows = x.reshape(*outer, 1, length * channels)
    rows = jnp.concatenate([rows[..., at * channels : (at + span) * channels] for at in starts], axis=-2)
    rows = _cut(in_memory(rows), tuple(window), (1,) * len(window), (1,) * len(window))
    y = jnp.dot(rows.reshape(-1, rows.shape[-1]), band.reshape(-1, tile * n_out), **options)
    return y.reshape(*rows.shape[:-2], -1, n_out)


def _depthwise(
    x: jax.Array, kernel: jax.Array, padding: list[Any], strides: Sizes, dilations: Sizes, options: dict[str, Any]
) -> jax.Array:
    """Convolve each channel of (batch, *positions, channels) alone, and return (channels, batch, *windows).

    Patches would copy each number once for every tap, and use it only once. So they are cut along all spatial axes but
    the last, and each row is multiplied by a matrix that has the channel's taps on its diagonals.
    """
    (*_, length, channels), (*window, size, _, _), (*outer, (low, high, gap)) = x.shape, kernel.shape, padding
    padded = low + (length - 1) * (gap + 1) + 1 + high
    starts = np.arange(0, padded - (size - 1) * dilations[-1], strides[-1])
    places = low + (gap + 1) * np.arange(length)
    reads = starts + dilations[-1] * np.arange(size)[:, None, None] == places[:, None]  # By tap, position and window.
    taps = kernel.reshape(-1, size, channels)
    bands = jnp.einsum("rtc,tpw->crpw", taps, reads.astype(kernel.dtype), precision="highest")
    rows = jax.lax.pad(jnp.moveaxis(x, -1, 0), jnp.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *outer, (0, 0, 0)])
    rows = patches(rows.reshape(channels * len(x), *rows.shape[2:]), tuple(window), strides[:-1], dilations[:-1])
    count, terms = len(x) * math.prod(rows.shape[1:-1]), rows.shape[-1]
    y = jnp.matmul(rows.reshape(channels, count, terms), bands.reshape(channels, terms, len(starts)), **options)
    return y.reshape(channels, len(x), *rows.shape[1:-1], len(starts))


@jax.custom_jvp
def _short_product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """Compute `x @ matrix` as a sum of rows, for a first layer's few rows. XLA can fuse that with the activation."""
    rows = jax.lax.broadcast_to_rank(matrix, x.ndim)
    return sum((x[..., tap : tap + 1] * rows[..., tap : tap + 1, :] for tap in range(len(matrix))), jnp.float32(0))


_short_product.defjvps(lambda dx, _, x, m: times(dx, m), lambda dm, _, x, m: times(x, dm))

TO_PATCHES = replacing_convolutions(by_patches)


_OVER_ROWS = (((0,), (0,)), ((), ()))
_SMALL_FACTOR = 2**14
_CLASHING_WIDTH = 512
_WORTH_PACKING = 64
"""YNNPACK copies the right factor, which a left one with fewer columns than this does not repay."""


def _is_slow_gradient(equation: Any) -> bool:
    """Whether the equation is a weight's gradient, `x.T @ upstream`, of a shape that XLA is slow at.

    XLA hands only untransposed left factors to YNNPACK, and the rest to Eigen. Eigen is as fast on most shapes, and
    loses on three:

    - small products, of which its set-up is a large part;
    - a factor whose rows lie a multiple of 2 KiB apart, and so evict each other from the cache;
    - a result with few columns.

    On an AMD EPYC the second would charge a hidden width of 512 up to half as much again per FLOP as a gated arm's 341.
    On an Intel Xeon its rewrite makes no net difference. `scripts/benchmarks/products.py` measures all three.
    """
    factors = [factor.aval for factor in equation.invars]
    if (
        equation.primitive.name != "dot_general"
        or equation.params["dimension_numbers"] != _OVER_ROWS
        or any(factor.ndim != 2 or factor.dtype != jnp.float32 for factor in factors)
    ):
        return False
    (rows, n_out), (_, n_in) = (factor.shape for factor in factors)
    return _suits_ynnpack(rows, n_in, n_out) or _has_few_columns(rows, n_in, n_out)


def _suits_ynnpack(rows: int, n_in: int, n_out: int) -> bool:
    narrow, wide = sorted((n_in, n_out))
    return rows * wide <= _SMALL_FACTOR or (wide % _CLASHING_WIDTH == 0 and narrow >= _WORTH_PACKING)


def _has_few_columns(rows: int, n_in: int, n_out: int) -> bool:
    """Whether the result has few enough columns to be slow, beside enough rows that transposing it is cheap."""
    return 2 * n_out <= n_in and 4 * n_out <= rows


def _gradient(upstream: jax.Array, x: jax.Array, *, precision: Any, preferred_element_type: Any, **_: Any) -> jax.Array:
    """Compute `upstream.T @ x`. JAX goes on to transpose that, so it is `x.T @ upstream` that needs no copy."""
    options = {"precision": precision, "preferred_element_type": preferred_element_type}
    (rows, n_in), n_out = x.shape, upstream.shape[1]
    if not _suits_ynnpack(rows, n_in, n_out):
        return _transposed_once(jax.lax.dot_general(upstream, x, _OVER_ROWS, **options)).T
    # Without a barrier, XLA would fold the transpose back into the product.
    if x.size <= upstream.size + n_in * n_out:
        return jnp.dot(jax.lax.optimization_barrier(x.T), upstream, **options).T
    return _transposed_once(jnp.dot(jax.lax.optimization_barrier(upstream.T), x, **options)).T


def _transposed_once(matrix: jax.Array) -> jax.Array:
    """Transpose inside a branch. XLA fuses nothing across one, and would repeat a plain transpose in every pass."""
    always = jax.lax.optimization_barrier(jnp.array(True))
    flat = jax.lax.cond(always, lambda m: m.T.ravel(), lambda m: jnp.zeros(m.size, m.dtype), matrix)
    return flat.reshape(matrix.shape[::-1])


TRANSPOSING = Rewrite(_is_slow_gradient, _gradient)


_LARGE = 2**14


class Flattening:
    """Packs a state's small arrays into vectors, and holds the `learner` that takes the packed state.

    Each array costs the optimiser several kernels, and for a small model their launches are most of its time. A large
    array costs more to copy into a shared vector than that saves, so it stays apart. The state is packed at the start
    of a chunk and unpacked at its end, so nothing outside the compiled chunk sees the vectors.
    """

    def __init__(self, learner: Learner, state: TrainState) -> None:
        arrays = jax.tree.leaves(state.params)
        self._structure: Any = jax.tree.structure(state.params)
        self._shapes = [(array.shape, array.size) for array in arrays]
        optimizer = learner.optimizer
        # Arrays share a vector only if weight decay and muP treat them alike.
        decays = [bool(optimizer.train.weight_decay) and each for each in jax.tree.leaves(optimizer.decay_mask)]
        factors = jax.tree.leaves(optimizer.factors) or [None] * len(arrays)
        groups: dict[tuple[bool, Any, int | None], list[int]] = {}
        for index, array in enumerate(arrays):
            groups.setdefault((decays[index], factors[index], index if array.size >= _LARGE else None), []).append(
                index
            )
        self._groups = list(groups.values())
        self._original = state
        self.learner = dataclasses.replace(
            learner,
            loss=lambda vectors, *rest: learner.loss(self._tree(vectors), *rest),
            optimizer=_VectorOptimizer(
                optimizer.train,
                None,
                [key[0] for key in groups],
                factors=optimizer.factors and [key[1] for key in groups],
            ),
        )

    def pack(self, state: TrainState) -> TrainState:
        """Turn each tree that is shaped like the parameters, as the optimiser's moments are, into a list of vectors."""
        params, opt_state = jax.tree.map(
            lambda node: self._vectors(node) if self._is_like_params(node) else node,
            (state.params, state.opt_state),
            is_leaf=self._is_like_params,
        )
        return state._replace(params=params, opt_state=opt_state)

    def unpack(self, state: TrainState) -> TrainState:
        params, opt_state = jax.tree.map(
            lambda before, node: self._tree(node) if self._is_like_params(before) else node,
            (self._original.params, self._original.opt_state),
            (state.params, state.opt_state),
            is_leaf=self._is_like_params,
        )
        return state._replace(params=params, opt_state=opt_state)

    def _is_like_params(self, node: Any) -> bool:
        return isinstance(node, dict) and jax.tree.structure(node) == self._structure

    def _vectors(self, tree: Tree) -> list[jax.Array]:
        arrays = jax.tree.leaves(tree)
        return [jnp.concatenate([arrays[index].ravel() for index in group]) for group in self._groups]

    def _tree(self, vectors: list[jax.Array]) -> Tree:
        arrays = {}
        for group, vector in zip(self._groups, vectors, strict=True):
            *starts, _ = itertools.accumulate(self._shapes[index][1] for index in group)
            for index, piece in zip(group, jnp.split(vector, starts), strict=True):
                arrays[index] = piece.reshape(self._shapes[index][0])
        return jax.tree.unflatten(self._structure, [arrays[index] for index in sorted(arrays)])


def _divides_by_scalar(equation: Any) -> bool:
    return equation.primitive.name == "div" and equation.invars[0].aval.ndim > equation.invars[1].aval.ndim == 0


_BY_RECIPROCAL = Rewrite(_divides_by_scalar, lambda vector, scalar: vector * (1 / scalar))
"""Adam's two bias corrections divide every weight by a scalar, which takes a CPU longer than reading the weights."""


class _VectorOptimizer(Optimizer):
    """An optimiser whose Optax update is traced and then rewritten into a cheaper form."""

    def at(self, learning_rate: jax.Array | float, recipe: Recipe = None) -> optax.GradientTransformationExtraArgs:
        plain = super().at(learning_rate, recipe)

        def update(grads: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
            # XLA would otherwise store the squared gradients, to share them between Adam and the step's gradient norm.
            # With clipping it shares the whole norm, which is worth having.
            grads = grads if self.train.clip else jax.lax.optimization_barrier(grads)
            return _BY_RECIPROCAL.call(plain.update, grads, state, params)

        return optax.GradientTransformationExtraArgs(plain.init, update)


_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
"""By default XLA uses vectors of at most 256 bits, even where the processor has wider ones."""
_SPLITTING_PASS = "cpu-parallel-task-assigner"
"""XLA's pass that splits elementwise operations over threads, which only costs time when no core is free."""


@functools.cache
def _minor_options() -> dict[str, Any]:
    """Return options that halve the time of compiling, unless XLA has retired the code generator that they select."""
    options: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}
    try:
        jax.jit(lambda: ()).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options


class CpuBackend(Backend):
    def compiler_options(
        self, single_threaded: bool = False, minor: bool = False, remat: bool = False
    ) -> dict[str, Any]:
        options = _OPTIONS | (super().compiler_options(remat=remat) or {}) | (_minor_options() if minor else {})
        if single_threaded:
            disabled = options.get("xla_disable_hlo_passes")
            options["xla_disable_hlo_passes"] = f"{disabled},{_SPLITTING_PASS}" if disabled else _SPLITTING_PASS
        return options

    def kernels(self, workload: Workload) -> Kernels:
        """Choose unfused attention. XLA fuses none on a CPU, where the unfused form's layout is the faster one."""
        return Kernels(stores=True)

    def forward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(TO_PATCHES.call, function)

    def run_steps(self, learner: Learner, state: TrainState, loop: Loop, solo: bool) -> TrainState:
        def run(learner: Learner, state: TrainState) -> TrainState:
            step = functools.partial(train_step, learner)
            return loop(functools.partial(TRANSPOSING.call, step) if solo else step, state)

        # The whole loss is rewritten, so that its own derivatives of the model are taken first, in whatever mode.
        learner = dataclasses.replace(learner, loss=self.forward(learner.loss))
        if not learner.optimizer.is_elementwise:
            return run(learner, state)
        flattening = Flattening(learner, state)
        return flattening.unpack(run(flattening.learner, flattening.pack(state)))
