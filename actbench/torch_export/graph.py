"""A `Graph` holds PyTorch operations, each only once, and simplifies them as they are added.

JAX broadcasts explicitly and PyTorch does not need to. So a node's shape may be smaller than that of the JAX value
which it stands for, as long as it broadcasts to that.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

Shape = tuple[Any, ...]
"""The sizes of the axes, as integers or as JAX's symbolic sizes."""

_SAME_NAME = (
    *("exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "abs", "sign", "floor", "ceil", "lgamma", "digamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc"),
)
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "and": "&", "or": "|", "xor": "^"}
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
ELEMENTWISE = {
    **{name: f"torch.{name}({{0}})" for name in _SAME_NAME},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_OPERATORS | COMPARISONS).items()},
    "neg": "-{0}",
    "not": "~{0}",
    "logistic": "torch.sigmoid({0})",
    "erf_inv": "torch.erfinv({0})",
    "is_finite": "torch.isfinite({0})",
    "bessel_i0e": "torch.special.i0e({0})",
    "bessel_i1e": "torch.special.i1e({0})",
    "max": "torch.maximum({0}, {1})",
    "min": "torch.minimum({0}, {1})",
    "atan2": "torch.atan2({0}, {1})",
    "rem": "torch.fmod({0}, {1})",
    "stop_gradient": "{0}.detach()",
}
"""The code for each of JAX's primitives that is one operation in PyTorch, by the primitive's name."""
KEPT_REDUCTIONS = ("sum", "mean", "amax", "amin")
"""The reductions of the last axis that also have a form which keeps that axis."""
CODE = {
    **ELEMENTWISE,
    **{name: f"F.{name}({{0}})" for name in ("relu", "relu6", "silu", "gelu", "mish", "selu", "hardswish")},
    "gelu_tanh": 'F.gelu({0}, approximate="tanh")',
    "elu": "F.elu({0}, {1})",
    "leaky_relu": "F.leaky_relu({0}, {1})",
    "softplus": "F.softplus({0})",
    "logaddexp": "torch.logaddexp({0}, {1})",
    "isnan": "torch.isnan({0})",
    "where": "torch.where({0}, {1}, {2})",
    "at_least": "{0}.clamp(min={1})",
    "at_most": "{0}.clamp(max={1})",
    "clamp": "{0}.clamp({1}, {2})",
    "times": "times({0}, {1})",
    "as_f": "{0}.to({like}.dtype)",
    "as_i": "{0}.long()",
    "as_b": "{0}.bool()",
    "channels": "{like}.new_full((), channels, dtype=torch.long)",
    "tensor_f": "{like}.new_full((), {0})",
    "tensor_i": "{like}.new_full((), {0}, dtype=torch.long)",
    "tensor_b": "{like}.new_full((), {0}, dtype=torch.bool)",
    **{name: f"{{0}}.{name}(-1)" for name in KEPT_REDUCTIONS},
    **{f"{name}_kept": f"{{0}}.{name}(-1, keepdim=True)" for name in KEPT_REDUCTIONS},
}
"""The code of each named operation. `like` is the activation's first input. Any other operation is its own code."""

_NEED_TENSORS = ("max", "min", "atan2", "rem", "logaddexp")
_BOUNDED = ("sin", "cos", "atan", "tanh", "logistic", "erf", "erfc")
_LINEAR = ("add", "sub", "neg", "where", "tensor_f", "as_f")
_RECTIFIERS = ("silu", "gelu", "gelu_tanh", "mish", "selu", "hardswish", "elu", "leaky_relu", "softplus")
_PASS_NAN_ON = ("add", "sub", "mul", "div", "neg", "exp", "expm1", "log", "log1p", "sqrt", *_BOUNDED, *_RECTIFIERS)
_NEGATIONS = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_MIRRORS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_HIGHEST_DEGREE = 4
_UNDERFLOW = 750
"""exp(-x) is zero in every dtype from here on."""
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(eq=False)
class Node:
    """An operation on other nodes, or else a `constant`, an `input` or a `knob`."""

    op: str
    args: tuple["Node", ...]
    shape: Shape
    kind: str
    """The type of its elements: f, i or b for floating-point, integer or boolean."""
    order: int
    """Its place among the graph's nodes, which is after all its arguments."""
    value: Any = None
    """A constant's NumPy array, or the name of an input or a knob."""
    sources: frozenset["Node"] = frozenset()
    """The inputs and knobs to which its gradient flows."""
    degree: float = 0.0
    """The power of the inputs that bounds it. This is infinite if it may overflow, or has a pole or a corner at which
    PyTorch's derivative may not be a formula's."""
    name: str | None = None
    """The variable that holds it in the activation's own source."""

    @property
    def number(self) -> Any:
        """The Python number that the node is, or None."""
        return self.value.item() if self.op == "constant" and not self.shape else None

    @property
    def is_tame(self) -> bool:
        return self.degree <= _HIGHEST_DEGREE


def reachable(outputs: Iterable[Node]) -> list[Node]:
    """Return the nodes that the outputs need, each after its arguments."""
    found, waiting = set(), list(outputs)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting.extend(node.args)
    return sorted(found, key=lambda node: node.order)


def stripped(shape: Shape) -> Shape:
    """Return a shape without its leading axes of size 1, which broadcasting puts back."""
    return tuple(itertools.dropwhile(lambda size: size == 1, shape))


class Graph:
    """Makes nodes.

    Attributes:
        differentiated: Whether PyTorch's autograd will go through the nodes. Their corners then keep JAX's derivatives.
        any_corner: Whether the derivative at the corner of a maximum does not matter to the nodes that are made now.
    """

    def __init__(self, differentiated: bool) -> None:
        self.differentiated, self.any_corner = differentiated, False
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def leaf(self, op: str, name: str, shape: Shape) -> Node:
        node = Node(op, (), shape, "f", len(self._nodes), name, degree=op == "input")
        node.sources = frozenset([node])
        return self._nodes.setdefault((op, name), node)

    def constant(self, value: Any) -> Node:
        """Return a number or a table. What float32 cannot hold is infinite, and a table of equal numbers is one."""
        array = np.asarray(value)
        kind = {"b": "b", "i": "i", "u": "i"}.get(array.dtype.kind, "f")
        if kind == "f":
            array = array if array.dtype.kind == "f" and array.itemsize >= 4 else array.astype(np.float32)
            array = np.where(np.abs(array) > _LARGEST, np.copysign(np.inf, array), array)
        is_uniform = array.size and np.array_equal(array, np.broadcast_to(array.flat[0], array.shape), equal_nan=True)
        array = np.asarray(array.flat[0]) if is_uniform else array.reshape(stripped(array.shape))
        node = Node("constant", (), array.shape, kind, len(self._nodes), array)
        node.degree = math.inf if np.isinf(array).any() else 0
        return self._nodes.setdefault((kind, array.shape, array.astype(float).tobytes()), node)

    def tensor(self, node: Node) -> Node:
        """Return the node in a form that is a tensor, for the operations that take no Python number."""
        return node if node.number is None else self.node(f"tensor_{node.kind}", [node])

    def node(self, op: str, args: Iterable[Node], shape: Shape | None = None, kind: str | None = None) -> Node:
        """Return an operation as it is. By default it is elementwise, and of the type of its last argument."""
        args = tuple(args)
        if shape is None:
            sizes = itertools.zip_longest(*(arg.shape[::-1] for arg in args), fillvalue=1)
            shape = tuple(next((size for size in axis if size != 1), 1) for axis in sizes)[::-1]
        kind = kind or ("b" if op in (*COMPARISONS, "isnan", "is_finite") else args[-1].kind)
        node = Node(op, args, shape, kind, len(self._nodes))
        if kind == "f":
            node.sources = frozenset().union(*(arg.sources for arg in args if op != "stop_gradient"))
            node.degree = _degree(op, args)
        return self._nodes.setdefault((op, *args), node)

    def __call__(self, op: str, *operands: Node | float) -> Node:
        """Return an elementwise operation, simplified."""
        args = [arg if isinstance(arg, Node) else self.constant(float(arg)) for arg in operands]
        if op == "where":
            return self._where(*args)
        if simpler := self._arithmetic(op, *args) or self._logic(op, *args) or self._corner(op, *args):
            return simpler
        needs_tensors = op in _NEED_TENSORS or all(arg.number is not None for arg in args)
        return self.node(op, map(self.tensor, args) if needs_tensors else args)

    def _is_inert(self, *nodes: Node) -> bool:
        """Return whether no gradient will pass through these nodes."""
        return not (self.differentiated and any(node.sources for node in nodes))

    def _arithmetic(self, op: str, a: Node, b: Node | None = None) -> Node | None:
        if b is None:
            if op == "neg" and a.op == "neg":
                return a.args[0]
            if op == "exp" and a.op == "neg" and (size := a.args[0]).op == "at_most":
                return self(op, self("neg", size.args[0])) if size.args[1].number >= _UNDERFLOW else None
            return a if op == "stop_gradient" and self._is_inert(a) else None
        if a.kind != "f":
            return None
        match op, a.number, b.number:
            case ("add" | "sub", _, 0) | ("mul" | "div" | "pow", _, 1):
                return a
            case ("add", 0, None) | ("mul", 1, None):
                return b
            case ("sub", 0, None) | ("mul", -1, None):
                return self("neg", b)
            case "mul", None, float():
                return self(op, b, a)
            case "add" | "sub", None, float(number) if number < 0:
                return self("sub" if op == "add" else "add", a, self.constant(-b.value))
            case "add" | "sub", _, None if b.op == "neg":
                return self("sub" if op == "add" else "add", a, b.args[0])
            case "div", None, None if b.op == "as_f" and b.args[0].op == "channels" and a.op in ("sum", "sum_kept"):
                is_whole = str(a.args[0].shape[-1]) == "channels"
                return self.node(a.op.replace("sum", "mean"), a.args, a.shape) if is_whole else None
            case "logaddexp", None, 0:
                return self("softplus", a)
            case "times", _, _ if a.is_tame and b.is_tame:
                return self("mul", a, b)
        return None

    def _logic(self, op: str, a: Node, b: Node | None = None) -> Node | None:
        if b is None:
            return a.args[0] if op == "not" and a.op == "not" else None
        if op == "ne" and a is b and a.kind == "f":
            return self("isnan", a)
        if op in _MIRRORS and a.number is not None and b.number is None:
            return self(_MIRRORS[op], b, a)
        if op in ("and", "or") and a.kind == "b":
            for known, other in ((a, b), (b, a)):
                if known.number is not None:
                    return other if known.number == (op == "and") else known
            if (op, b.op) == ("or", "eq") and a.op in ("lt", "gt") and set(a.args) == set(b.args):
                return self(f"{a.op[0]}e", *a.args)
        return None

    def _corner(self, op: str, a: Node, b: Node | None = None) -> Node | None:
        """Simplify a corner. At a tie, JAX and `torch.maximum` halve the gradient, and `clamp` does not."""
        if op == "abs" and not self._is_inert(a):  # Its derivative at 0 is 1 in JAX, and 0 in PyTorch.
            return self("where", self("ge", a, 0), a, self("neg", a))
        if op not in ("max", "min") or b is None:
            return None
        if op == "max" and b.op == "neg" and b.args[0] is a and self._is_inert(a):
            return self("abs", a)
        a, b = (b, a) if a.number is not None else (a, b)
        if b.number == (-math.inf if op == "max" else math.inf):
            return a
        if b.number is None or not (self.any_corner or self._is_inert(a)):
            return None
        if op == "max" and b.number == 0 and a.kind == "f" and self._is_inert(a):
            return self("relu", a)
        if op == "min" and a.op == "at_least":
            return self.node("clamp", [*a.args, b])
        return self.node("at_least" if op == "max" else "at_most", [self.tensor(a), b])

    def _where(self, mask: Node, yes: Node, no: Node) -> Node:
        if mask.number is not None or yes is no:
            return yes if mask.number else no
        if no.op == "neg" and no.args[0] is yes and self._is_inert(yes) and _is(mask, "ge", yes, 0):
            return self("abs", yes)
        if yes.number == 0 and self._is_inert(no) and (product := self._guarded_product(mask, no)):
            return product
        # A formula's condition has a third branch for NaN, which is needless if the second passes NaN on.
        if no.op == "where" and mask.op in _NEGATIONS and _is(no.args[0], _NEGATIONS[mask.op], *mask.args):
            _, other, neither = no.args
            compared = [arg for arg in mask.args if arg.number is None]
            if neither.number != neither.number and all(_passes_nan_on(arg, other) for arg in compared):
                return self("where", mask, yes, other)
        if yes.number is None or no.number is None:
            return self.node("where", [mask, yes, no])
        if (yes.number, no.number) == (1, 0):
            return mask if yes.kind == "b" else self.node(f"as_{yes.kind}", [mask], kind=yes.kind)
        return self.node("where", [mask, self.tensor(yes), no])

    def _guarded_product(self, mask: Node, product: Node) -> Node | None:
        """Recognise the product in a formula's chain rule, which is 0 where it is NaN and a factor is 0."""
        factors = product.args if product.op == "mul" else ()
        if _is(mask, "isnan", product):
            return factors[0] if factors and factors[0].number == 0 else None
        if mask.op != "and" or not _is(mask.args[0], "isnan", product):
            return None
        zero = mask.args[1]
        if (
            zero.op == "or"
            and factors
            and all(_is(is_0, "eq", x, 0) for is_0, x in zip(zero.args, factors, strict=True))
        ):
            return self("times", *factors)
        if zero.op == "eq" and zero.args[1].number == 0:
            # A finite multiple of a factor is not NaN where that factor is 0.
            is_multiple = product.op == "neg" or (factors and math.isfinite(factors[0].number or math.inf))
            return product if zero.args[0] is product or (is_multiple and zero.args[0] is product.args[-1]) else None
        return None


def _is(node: Node, op: str, *args: Node | float) -> bool:
    return node.op == op and all(
        own is arg if isinstance(arg, Node) else own.number == arg for own, arg in zip(node.args, args, strict=True)
    )


def _passes_nan_on(source: Node, result: Node) -> bool:
    """Return whether the result is sure to be NaN wherever the source is."""
    spoilt = {source}
    for node in reachable([result]):
        if node.op == "where":
            is_spoilt = spoilt.issuperset(node.args[1:])
        elif node.op == "pow":
            is_spoilt = node.args[0] in spoilt and bool(node.args[1].number)
        else:
            is_spoilt = node.op in _PASS_NAN_ON and not spoilt.isdisjoint(node.args)
        if is_spoilt:
            spoilt.add(node)
    return result in spoilt


def _degree(op: str, args: tuple[Node, ...]) -> float:
    if not (args and all(arg.is_tame for arg in args)):
        return math.inf
    degrees = [arg.degree for arg in args]
    if op in _BOUNDED:
        return 0
    if op in _LINEAR or op in _RECTIFIERS or (op == "relu" and args[0].op == "input"):
        return max(degrees)
    if op == "mul" or (op == "div" and (args[1].number or args[1].op == "knob")):
        return sum(degrees)
    power = args[-1].number
    return degrees[0] * power if op == "pow" and power in range(2, _HIGHEST_DEGREE + 1) else math.inf
