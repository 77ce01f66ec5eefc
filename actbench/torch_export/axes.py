"""This module translates JAX's operations on axes, such as broadcasts, reductions and slices, into PyTorch's.

An activation is traced on a matrix of (rows, channels). Most code for that is also right for any number of leading
axes. Where it is not, the module that is printed flattens its input first.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from actbench.errors import InputError
from actbench.torch_export.graph import KEPT_REDUCTIONS, Graph, Node, Shape, stripped

ROWS, CHANNELS = jax.export.symbolic_shape("rows, channels")
_REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "amax", "reduce_min": "amin", "argmax": "argmax", "argmin": "argmin"}
_REDUCTIONS |= {"reduce_and": "all", "reduce_or": "any"}
_UNSQUEEZE = "{0}.unsqueeze(-1)"


class Axes:
    """Adds operations on axes to a graph. Each takes the shape of the JAX value that a node stands for.

    Attributes:
        is_flat: Whether any operation so far needs the inputs to have exactly one leading axis.
    """

    def __init__(self, graph: Graph, input_shape: Shape) -> None:
        self._graph, self._input_shape, self.is_flat = graph, input_shape, False
        self._stacks: set[Node] = set()

    def translate(self, equation: Any, args: list[Node]) -> list[Node] | None:
        """Return the results of an equation that is not elementwise, or None if it has no translation."""
        name, params = equation.primitive.name, equation.params
        shapes, outs = ([variable.aval.shape for variable in own] for own in (equation.invars, equation.outvars))
        if name == "split":
            ends = itertools.pairwise(itertools.accumulate(params["sizes"], initial=0))
            cuts = ({params["axis"]: (*pair, 1)} for pair in ends)
            return [self._slice(args[0], shapes[0], cut, out) for cut, out in zip(cuts, outs, strict=True)]
        node = self._single(name, args, shapes, outs[0], params) if len(outs) == 1 else None
        return [node] if node else None

    def whole(self, node: Node, shape: Shape) -> Node:
        """Return the node as a tensor of exactly this shape."""
        graph = self._graph
        if shape == self._input_shape and node.number == 0 and node.kind == "f":
            return graph.node("torch.zeros_like({like})", [], shape, "f")
        if (node := graph.tensor(node)).shape == shape:
            return node
        code = "{0}.expand_as({like})" if shape == self._input_shape else f"{{0}}.expand({self._sizes(shape)})"
        return graph.node(code, [node], shape)

    def stacked(self, items: Sequence[Node], shape: Shape) -> Node:
        """Stack nodes along a new first axis, which gives `shape`."""
        code = f"torch.stack([{_operands(items)}])"
        self._stacks.add(stack := self._graph.node(code, [self.whole(item, shape[1:]) for item in items], shape))
        return stack

    def item(self, stack: Node, shape: Shape, index: int) -> Node:
        """Return one entry of the first axis."""
        if len(stack.shape) < len(shape):
            return stack
        if stack.op == "constant":
            return self._graph.constant(stack.value[index])
        if stack in self._stacks:
            return stack.args[index]
        return self._graph.node(f"{{0}}[{index}]", [self.whole(stack, shape)], shape[1:])

    def _single(self, name: str, args: list[Node], shapes: list[Shape], out: Shape, params: Any) -> Node | None:
        graph = self._graph

        def on_whole(code: str) -> Node:
            self.is_flat |= any("rows" in str(shape) for shape in (*shapes, out))
            return graph.node(code, map(self.whole, args, shapes), out)

        match name:
            case "dim_as_value":
                code = f"{{like}}.new_full((), {self._sizes([params['dim']])}, dtype=torch.long)"
                return graph.node("channels" if params["dim"] == CHANNELS else code, [], (), "i")
            case "iota":
                size, later = out[params["dimension"]], out[params["dimension"] + 1 :]
                line = graph.node(f"torch.arange({self._sizes([size])}, device={{like}}.device)", [], (size,), "i")
                line = graph.node("as_f", [line], kind="f") if jnp.issubdtype(params["dtype"], jnp.floating) else line
                return self._reshaped(line, (size,), (size, *(1 for _ in later)))
            case "broadcast_in_dim":
                sizes = dict(zip(params["broadcast_dimensions"][::-1], args[0].shape[::-1], strict=False))
                return self._reshaped(args[0], args[0].shape, tuple(sizes.get(axis, 1) for axis in range(len(out))))
            case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
                return self._reshaped(args[0], shapes[0], out)
            case _ if name in _REDUCTIONS:
                return self._reduced(_REDUCTIONS[name], args[0], shapes[0], [*map(int, params["axes"])], out)
            case "slice":
                steps = params["strides"] or [1] * len(out)
                cuts = zip(params["start_indices"], params["limit_indices"], steps, strict=True)
                return self._slice(args[0], shapes[0], dict(enumerate(cuts)), out)
            case "dynamic_slice" if all(start.number is not None for start in args[1:]):
                return self._window(args[0], shapes[0], dict(enumerate(start.number for start in args[1:])), out)
            case "gather":
                return self._gathered(args, shapes, out, params)
            case "concatenate":
                return on_whole(f"torch.cat([{_operands(args)}], dim={params['dimension']})")
            case "stack":
                return on_whole(f"torch.stack([{_operands(args)}], dim={params['axis']})")
            case "transpose":
                return on_whole(f"{{0}}.permute({self._sizes(params['permutation'])})")
            case "rev":
                return on_whole(f"{{0}}.flip({self._sizes(params['dimensions'])})")
            case "cumsum":
                flip = f".flip({params['axis']})" * params["reverse"]
                return on_whole(f"{{0}}{flip}.cumsum({params['axis']}){flip}")
            case "sort":
                return on_whole(f"{{0}}.sort(dim={params['dimension']}, stable=True).values")
            case "pad" if args[1].number is not None and not any(inner for *_, inner in params["padding_config"]):
                ends = self._sizes([end for low, high, _ in params["padding_config"][::-1] for end in (low, high)])
                self.is_flat = True
                return graph.node(
                    f"F.pad({{0}}, ({ends}), value={{1}})", [self.whole(args[0], shapes[0]), args[1]], out
                )
            case "dot_general" if not params["dimension_numbers"][1][0]:
                left, right = ([*map(int, axes)] for axes in params["dimension_numbers"][0])
                return on_whole(f"torch.tensordot({{0}}, {{1}}, dims=({left}, {right}))")
        return None

    def _sizes(self, sizes: Sequence[Any]) -> str:
        text = ", ".join(map(str, sizes))
        if "(" in text or "^" in text:  # JAX's notation is Python's only for sums and products.
            raise InputError(f"it has an axis of size {text}")
        self.is_flat |= "rows" in text
        return text or "()"

    def _reshaped(self, x: Node, shape: Shape, out: Shape) -> Node:
        graph, kept = self._graph, stripped(out)
        if x.number is not None or (stripped(shape) == kept and len(x.shape) <= len(out)):
            return x
        x = self.whole(x, shape)
        if x.op == "constant":
            return graph.constant(x.value.reshape(kept))
        if kept == (*x.shape, 1):
            is_reduced = x.op in KEPT_REDUCTIONS
            return graph.node(f"{x.op}_kept", x.args, kept) if is_reduced else graph.node(_UNSQUEEZE, [x], kept)
        code = "{0}.squeeze(-1)" if x.shape == (*kept, 1) else f"{{0}}.reshape({self._sizes(kept)})"
        return graph.node(code, [x], kept)

    def _reduced(self, method: str, x: Node, shape: Shape, axes: list[int], out: Shape) -> Node:
        graph, is_index = self._graph, method.startswith("arg")
        if not is_index and all(shape[axis] == 1 for axis in axes):
            return self._reshaped(x, shape, out)
        if not out:
            code = f"{{0}}.{method}()"
        elif axes == [len(shape) - 1]:
            code = method if method in KEPT_REDUCTIONS else f"{{0}}.{method}(-1)"
        elif (method, axes, shape[:-1]) == ("sum", [0], (ROWS,)):
            code = f"{{0}}.sum_to_size({self._sizes(out)})"
        else:
            self.is_flat |= "rows" in str(shape)
            code = f"{{0}}.{method}({axes if axes[1:] else axes[0]})"
        return graph.node(code, [self.whole(x, shape)], out, "i" if is_index else x.kind)

    def _slice(self, x: Node, shape: Shape, cuts: Mapping[int, tuple[Any, Any, int]], out: Shape) -> Node:
        parts = []
        for axis, size in enumerate(shape):
            start, end, step = cuts.get(axis, (0, size, 1))
            ends = ["" if given == usual else self._sizes([given]) for given, usual in ((start, 0), (end, size))]
            parts.append(":".join(ends) + f":{step}" * (step != 1))
        self.is_flat |= "rows" in str(shape) and parts[0] != ":"
        index = ", ".join(["...", *parts[1:]] if parts[0] == ":" else parts)
        return self._graph.node(f"{{0}}[{index}]", [self.whole(x, shape)], out)

    def _window(self, x: Node, shape: Shape, starts: Mapping[int, int], sizes: Shape) -> Node:
        """Cut a window of these sizes. JAX moves one that would stick out."""
        inside = {axis: start and min(max(start, 0), shape[axis] - sizes[axis]) for axis, start in starts.items()}
        cuts = {axis: (inside.get(axis, 0), inside.get(axis, 0) + size, 1) for axis, size in enumerate(sizes)}
        return self._slice(x, shape, cuts, sizes)

    def _gathered(self, args: list[Node], shapes: list[Shape], out: Shape, params: Any) -> Node | None:
        """Translate cutting out one window, and indexing the last axis by an array of integers."""
        graph, numbers, sizes = self._graph, params["dimension_numbers"], tuple(params["slice_sizes"])
        (x, index), shape = args, shapes[0]
        if numbers.operand_batching_dims or params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
            return None
        if len(shapes[1]) == 1 and index.op == "constant":
            starts = zip(numbers.start_index_map, np.broadcast_to(index.value, shapes[1]).tolist(), strict=True)
            return self._reshaped(self._window(x, shape, dict(starts), sizes), sizes, out)
        last = (len(shape) - 1,)
        is_of_last = numbers.start_index_map == numbers.collapsed_slice_dims == last and sizes[:-1] == shape[:-1]
        if not is_of_last or numbers.offset_dims != tuple(range(len(shape) - 1)):
            return None
        index = index.args[0] if index.op == _UNSQUEEZE else self._reshaped(index, shapes[1], shapes[1][:-1])
        index = self.whole(self._clipped(index, int(shape[-1]) - 1), shapes[1][:-1])
        return graph.node("{0}[..., {1}]" if shape[1:] else "{0}[{1}]", [self.whole(x, shape), index], out, x.kind)

    def _clipped(self, index: Node, last: int) -> Node:
        """Clip an index as JAX does. One that is clipped already needs neither that nor JAX's test for a minus."""
        graph = self._graph
        is_wrapped = index.op == "where" and index.args[0] is graph("lt", index.args[2], graph.constant(0))
        plain = index.args[2] if is_wrapped else index
        if plain.op == "clamp" and plain.args[1].number >= 0 and plain.args[2].number <= last:
            return plain
        return graph.node("clamp", [graph.tensor(index), graph.constant(0), graph.constant(last)])


def _operands(nodes: Sequence[Node]) -> str:
    return ", ".join(f"{{{index}}}" for index in range(len(nodes)))
