"""Rules for the ATen operators that neither the interpreter has nor PyTorch's decompositions take apart suitably."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from actbench.translation.expressions import CHOSEN, ZERO, Expressions

Grid = np.ndarray
"""An array of indices into a table of expressions, in the shape of the tensor that it stands for."""
_SAME = ("clone", "_to_copy", "convert_element_type")
_MOST_COMPARED = 256
"""The longest axis that is sorted, or indexed by the data. Each takes an expression for every pair of positions."""


class Rules:
    """Each public method below `each` is the rule of the operator of its name, and takes grids in place of tensors."""

    def __init__(self, table: Expressions) -> None:
        self._table = table

    def apply(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return the grid of an operator's result, or several, or None if there is no rule for it."""
        if name in _SAME:
            return args[0]
        if name in ("silu_backward", "mish_backward"):
            return self.each("mul", args[0], self.each(name.replace("backward", "slope"), args[1]))
        if name in ("sum", "amax", "amin", "any", "all"):
            return self._reduced(name, *args, **kwargs)
        if name in ("max", "min"):
            return self._extreme(name, *args, **kwargs)
        rule = None if name.startswith("_") or name in ("apply", "each") else getattr(self, name, None)
        return rule(*args, **kwargs) if rule else None

    def each(self, operator: str, *operands: Grid | float) -> Grid:
        """Apply an operator of the interpreter to each element of broadcast grids and numbers."""
        grids = np.broadcast_arrays(*map(self._grid, operands))
        rows = zip(*(grid.ravel().tolist() for grid in grids), strict=True)
        return np.array([self._table.apply(operator, *row) for row in rows], int).reshape(grids[0].shape)

    def _grid(self, operand: Grid | float) -> Grid:
        return operand if isinstance(operand, np.ndarray) else np.array(self._table.constant(operand))

    def _numbers(self, count: int) -> Grid:
        return np.array([self._table.constant(number) for number in range(count)], int)

    # Arithmetic

    def add(self, a: Grid, b: Grid, alpha: float = 1) -> Grid:
        return self.each("add", a, self.each("mul", b, alpha))

    def sub(self, a: Grid, b: Grid, alpha: float = 1) -> Grid:
        return self.each("sub", a, self.each("mul", b, alpha))

    def rsub(self, a: Grid, b: Grid, alpha: float = 1) -> Grid:
        return self.sub(b, a, alpha)

    def div(self, a: Grid, b: Grid, rounding_mode: str | None = None) -> Grid:
        if rounding_mode == "floor":  # PyTorch rounds the exact quotient down, and not the rounded one.
            return self.each("round", self.each("div", self.each("sub", a, self.each("remainder", a, b)), b))
        return self.each(rounding_mode, self.each("div", a, b)) if rounding_mode else self.each("div", a, b)

    def floor_divide(self, a: Grid, b: Grid) -> Grid:
        return self.div(a, b, "floor")

    def reciprocal(self, x: Grid) -> Grid:
        return self.each("div", 1, x)

    def sgn(self, x: Grid) -> Grid:
        return self.each("sign", x)

    def clamp(self, x: Grid, min: Grid | None = None, max: Grid | None = None) -> Grid:
        x = x if min is None else self.each("maximum", x, min)
        return x if max is None else self.each("minimum", x, max)

    def gelu(self, x: Grid, approximate: str = "none") -> Grid:
        return self.each("gelu_tanh" if approximate == "tanh" else "gelu", x)

    def gelu_backward(self, gradient: Grid, x: Grid, approximate: str = "none") -> Grid:
        return self.each("mul", gradient, self.each("gelu_tanh_slope" if approximate == "tanh" else "gelu_slope", x))

    def hardshrink_backward(self, gradient: Grid, x: Grid, threshold: float) -> Grid:
        return self.each("where", self.each("le", self.each("abs", x), threshold), 0, gradient)

    softshrink_backward = hardshrink_backward

    def mm(self, a: Grid, b: Grid) -> Grid:
        return self._reduced("sum", self.each("mul", a[..., None], b[..., None, :, :]), [-2])

    bmm = mm

    # Writing

    def copy(self, _: Grid, source: Grid, non_blocking: bool = False) -> Grid:
        return self._grid(source)

    fill = copy

    def zero(self, _: Grid) -> Grid:
        return np.array(ZERO)

    def masked_fill(self, x: Grid, mask: Grid, value: Grid) -> Grid:
        return self.each("where", mask, value, x)

    # Masks. Their results have a place for every element, which says under which condition it exists.

    def masked_get(self, x: Grid, mask: Grid) -> Grid:
        return self.each(CHOSEN, _leading(mask, x), x).reshape(mask.size, *x.shape[mask.ndim :])

    def masked_select(self, x: Grid, mask: Grid) -> Grid:
        return self.each(CHOSEN, mask, x).ravel()

    def masked_put(self, x: Grid, mask: Grid, values: Grid, accumulate: bool = False) -> Grid:
        values = np.broadcast_to(values, (mask.size, *x.shape[mask.ndim :])).reshape(x.shape)
        mask = _leading(mask, x)
        values = np.vectorize(self._table.within, [int])(mask, values)
        return self.each("where", mask, self.each("add", x, values) if accumulate else values, x)

    def masked_scatter(self, x: Grid, mask: Grid, source: Grid) -> Grid:
        return self.masked_put(x, np.broadcast_to(mask, x.shape), source.ravel())

    def masked_scatter_backward(self, gradient: Grid, mask: Grid, sizes: Sequence[int]) -> Grid:
        return self.masked_select(gradient, mask).reshape(sizes)

    # Reductions

    def _reduced(self, operator: str, x: Grid, dim: Any = None, keepdim: bool = False, **_: Any) -> Grid:
        axes = sorted(axis % x.ndim for axis in np.ravel(range(x.ndim) if dim in (None, []) else dim)) if x.ndim else []
        rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(-1, math.prod(x.shape[axis] for axis in axes))
        absent = {"amax": -math.inf, "amin": math.inf, "all": 1}.get(operator, 0)

        def present(index: int) -> int:
            while self._table[index][0] == CHOSEN:
                index = self._table.apply("where", *self._table[index][1:], self._table.constant(absent))
            return index

        results = np.array([self._table.entry(operator, *map(present, row)) for row in rows.tolist()])
        return results.reshape([1 if a in axes else size for a, size in enumerate(x.shape) if keepdim or a not in axes])

    def mean(self, x: Grid, dim: Any = None, keepdim: bool = False, **_: Any) -> Grid:
        total = self._reduced("sum", x, dim, keepdim)
        return self.each("div", total, x.size // total.size)

    def var(self, x: Grid, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Grid:
        total = self._reduced("sum", self.each("pow", self.sub(x, self.mean(x, dim, True)), 2), dim, keepdim)
        return self.each("div", total, x.size // total.size - (1 if correction is None else correction))

    def _extreme(self, name: str, x: Grid, dim: int | None = None, keepdim: bool = False) -> Any:
        """`max` or `min`. Along an axis they also give the position, which is the first among equals."""
        if dim is None:
            return self._reduced(f"a{name}", x)
        best, *others = np.split(x, x.shape[dim], dim)
        position = np.full_like(best, ZERO)
        for number, other in enumerate(others, 1):
            position = self.each("where", self.each("gt" if name == "max" else "lt", other, best), number, position)
            best = self.each(f"{name}imum", best, other)
        return (best, position) if keepdim else (best.squeeze(dim), position.squeeze(dim))

    # Positions that depend on the data

    def gather(self, x: Grid, dim: int, index: Grid, sparse_grad: bool = False) -> Grid | None:
        if x.shape[dim] > _MOST_COMPARED:
            return None
        found = np.array(ZERO)
        for number, part in enumerate(np.split(x, x.shape[dim], dim)):
            found = self.each("where", self.each("eq", index, number), part, found)
        return found

    def scatter(self, x: Grid, dim: int, index: Grid, source: Grid, accumulate: bool = False) -> Grid:
        positions = np.moveaxis(self._numbers(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1)), 0, dim)
        parts = (np.split(each, index.shape[dim], dim) for each in np.broadcast_arrays(index, self._grid(source)))
        for place, part in zip(*parts, strict=True):
            x = self.each(
                "where", self.each("eq", place, positions), self.each("add", x, part) if accumulate else part, x
            )
        return x

    scatter_add = functools.partialmethod(scatter, accumulate=True)

    def indexed_get(self, x: Grid, index: Grid) -> Grid | None:
        if x.ndim > 1 or not index.ndim:
            return None
        found = self.gather(x, 0, self.each("remainder", index, len(x)).ravel())
        return None if found is None else found.reshape(index.shape)

    def indexed_put(self, x: Grid, index: Grid, values: Grid, accumulate: bool = False) -> Grid | None:
        """The backward pass of `indexed_get`."""
        if x.ndim > 1 or not accumulate:
            return None
        hits = self.each("eq", self.each("remainder", index, len(x))[..., None], self._numbers(len(x)))
        return self.add(x, self._reduced("sum", self.each("where", hits, values[..., None], 0), range(index.ndim)))

    def bucketize(self, x: Grid, boundaries: Grid, out_int32: bool = False, right: bool = False) -> Grid:
        return self._reduced("sum", self.each("ge" if right else "gt", x[..., None], boundaries), [-1])

    def sort(self, x: Grid, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
        x = np.moveaxis(x, dim, -1)
        if (size := x.shape[-1]) > _MOST_COMPARED:
            return None
        before = (
            self.each(name, x[..., None, :], x[..., None]) for name in (("ge", "gt") if descending else ("le", "lt"))
        )
        ranks = self._reduced("sum", np.where(np.tri(size, k=-1, dtype=bool), *before), [-1])
        results = (self.scatter(np.full_like(x, ZERO), -1, ranks, each) for each in (x, self._numbers(size)))
        return tuple(np.moveaxis(each, -1, dim) for each in results)


def _leading(mask: Grid, x: Grid) -> Grid:
    """Broadcast a mask of the first axes of x to all of them."""
    return np.broadcast_to(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), x.shape)
