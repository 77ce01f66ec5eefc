"""This module traces an activation, and translates its jaxpr into a graph of PyTorch operations.

Where PyTorch's autograd gives the derivatives that JAX trains with, the graph has only the value. Otherwise the
backward pass is traced as well, and is printed as that of a `torch.autograd.Function`.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from actbench.activations import ACTIVATIONS, Activation, Knob, catalogue
from actbench.activations.curve import precision
from actbench.errors import InputError, brief
from actbench.torch_export.axes import CHANNELS, ROWS, Axes
from actbench.torch_export.graph import ELEMENTWISE, Graph, Node, Shape
from actbench.torch_export.variables import assigned_to

_CALLS = ("jit", "closed_call", "checkpoint", "remat", "remat2", "custom_jvp_call", "custom_vjp_call")
_ELEMENTWISE = (
    *ELEMENTWISE,
    *("integer_pow", "square", "select_n", "convert_element_type", "reduce_precision", "add_any", "clamp", "round"),
    *("cbrt", "polygamma", "copy"),
)
_MOST_FOLDED = 16
_MOST_UNROLLED = 64
_TRIAL_CHANNELS = 48

_BUILT_INS: dict[str, Callable[..., Node | None]] = {
    **{name: lambda op, z, name=name: op(name, z) for name in ("tanh", "silu", "gelu", "gelu_tanh", "mish", "selu")},
    "sigmoid": lambda op, z: op("logistic", z),
    "hard_swish": lambda op, z: op("hardswish", z),
    "swish": lambda op, z, beta: op("mul", z, op("logistic", op("mul", beta, z))),
    "gelu_sigmoid": lambda op, z: _BUILT_INS["swish"](op, z, 1.702),
    "softplus": lambda op, z, beta: op("div", op("softplus", op("mul", beta, z)), beta),
    "elu": lambda op, z, alpha: None if alpha.number is None else op("elu", z, alpha),
    "leaky_relu": lambda op, z, alpha: (
        op("where", op("gt", z, 0), z, op("mul", alpha, z)) if alpha.number is None else op("leaky_relu", z, alpha)
    ),
    "normal": lambda op, z: op("mul", 0.5, op("erfc", op("mul", -math.sqrt(0.5), z))),
}
"""The functions of actbench that PyTorch has, or nearly has. The others are translated from their jaxprs."""
_SEARCH = 'torch.searchsorted({{0}}, {{1}}.contiguous(), side="{}")'
_OF_JAX: dict[str, list[tuple[Callable[..., Any], str]]] = {
    "relu": [(jax.nn.relu, "relu")],
    "relu6": [(jax.nn.relu6, "relu6")],
    "logaddexp": [(jnp.logaddexp, "logaddexp")],
    "signbit": [(jnp.signbit, "torch.signbit({0})")],
    "searchsorted": [(functools.partial(jnp.searchsorted, side=s), _SEARCH.format(s)) for s in ("left", "right")],
}
"""The functions of JAX that PyTorch has too, and whose jaxprs have a loop, a bit cast or a derivative of their own."""


class _NeedsBackward(Exception):
    """Autograd would not give the derivative that JAX trains with."""


@dataclass(frozen=True)
class Traced:
    """An activation as PyTorch operations.

    Attributes:
        leaves: The inputs, and then the learned knobs.
        value: The result. For a gate times u, it is the gate.
        gradients: The gradient of each leaf, in terms of the input `grad`, or nothing if autograd is to find them.
        is_flat: Whether the operations need their inputs as matrices of (rows, channels).
        channels: The only number of channels that the operations are right for, if they are not right for all.
    """

    leaves: tuple[Node, ...]
    value: Node
    gradients: tuple[Node, ...]
    is_flat: bool
    channels: int | None


def trace(activation: Activation, channels: int | None = None) -> Traced:
    """Translate an activation, or refuse it with the cause. `channels` is used only if its code depends on that."""
    try:
        return _trace(activation, None)
    except Exception:  # A function can fail on a symbolic size in any way.
        pass
    try:
        traced = _trace(activation, channels or _TRIAL_CHANNELS)
    except Exception as error:
        cause = error if isinstance(error, InputError) else f"tracing it raised {brief(error)}"
        raise InputError(f"{activation.definition.name} cannot be written in PyTorch: {cause}") from None
    if channels is None:
        raise InputError(
            f"the code of {activation.definition.name} depends on the number of channels. Give that number: "
            "--channels N, or channels=N in Python."
        )
    return traced


def trace_constraint(knob: Knob) -> tuple[Node, Node]:
    """Translate a learned knob's parametrisation. Returns the number that the optimiser moves, and the knob's value."""
    translator = _Translator(differentiated=True)
    raw = translator.graph.leaf("knob", "raw", ())
    with precision("float32"):
        return raw, translator.call(knob.constrain, [raw], "float32")[0]


def _trace(activation: Activation, channels: int | None) -> Traced:
    definition = activation.definition
    is_own = bool(definition.written) or definition.function in [own.function for own in ACTIVATIONS.builtin.values()]
    # In float32, actbench's own functions replace special functions by polynomials, which nobody wants to read.
    dtype = "float64" if is_own else "float32"
    shape: Shape = ROWS, channels or CHANNELS
    count = len(definition.inputs)

    def function(*arrays: jax.Array) -> jax.Array:
        return activation(*arrays[:count], **dict(zip(activation.learned, arrays[count:], strict=True)))

    def backward(grad: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        return jax.vjp(function, *arrays)[1](grad)

    def forward(differentiated: bool) -> tuple[_Translator, list[Node], Node]:
        translator = _Translator(differentiated, shape)
        graph = translator.graph
        leaves = [graph.leaf("input", name, shape) for name in definition.inputs]
        leaves += [graph.leaf("knob", name, activation.knob_shape(name, shape[1])) for name in activation.learned]
        if definition.function is catalogue.softmax:
            return translator, leaves, graph.node("torch.softmax({0}, dim=-1)", leaves)
        return translator, leaves, translator.axes.whole(translator.call(function, leaves, dtype)[0], shape)

    with precision(dtype):
        try:
            # A formula's derivatives are exact, so autograd finds them too, unless a part can overflow or has a corner.
            translator, leaves, value = forward(differentiated=not definition.written)
            if value.sources != set(leaves) or (definition.written and not value.is_tame):
                raise _NeedsBackward
            gradients = []
        except _NeedsBackward:
            translator, leaves, value = forward(differentiated=False)
            found = translator.call(backward, [translator.graph.leaf("input", "", shape), *leaves], dtype)
            gradients = [translator.axes.whole(node, leaf.shape) for node, leaf in zip(found, leaves, strict=True)]
        if not is_own:
            _check_layout(activation, channels or _TRIAL_CHANNELS)
    return Traced(tuple(leaves), value, tuple(gradients), translator.axes.is_flat, channels)


def _check_layout(activation: Activation, channels: int) -> None:
    """Refuse a function that is another one on three axes than on the two that were traced, as one of `axis=1` is."""
    z = np.sin(np.arange(6 * channels, dtype=np.float32) ** 2).reshape(2, 3, channels)
    try:
        on_three = jax.jit(activation.__call__)(z)
    except Exception:
        return  # It only takes matrices, so it has no other meaning.
    on_two = jax.jit(activation.__call__)(z.reshape(6, channels))
    if not np.allclose(on_three.reshape(6, channels), on_two, rtol=1e-4, atol=1e-5, equal_nan=True):
        raise InputError("it acts along another axis than the last. Name the channels' axis as -1.")


class _Translator:
    """Interprets jaxprs on the nodes of one graph."""

    def __init__(self, differentiated: bool, input_shape: Shape = ()) -> None:
        self.graph = Graph(differentiated)
        self.axes = Axes(self.graph, input_shape)

    def call(self, function: Callable[..., Any], args: Sequence[Node], dtype: str) -> list[Node]:
        abstract = [jax.ShapeDtypeStruct(arg.shape, dtype) for arg in args]
        return self._run(jax.make_jaxpr(function)(*abstract), args, has_names=True)

    def _run(self, program: Any, args: Sequence[Node], has_names: bool) -> list[Node]:
        jaxpr, graph = getattr(program, "jaxpr", program), self.graph
        constants = map(graph.constant, getattr(program, "consts", ()))
        nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

        def read(variable: Any) -> Node:
            dtype = variable.aval.dtype
            if isinstance(variable, core.Literal):
                return graph.constant(np.asarray(variable.val).astype(dtype))
            return nodes[variable]

        named = {}
        for equation in _live(jaxpr):
            results = self._equation(equation, [read(variable) for variable in equation.invars], has_names)
            nodes.update(zip(equation.outvars, results, strict=True))
            if has_names and (assignment := assigned_to(equation)):
                named[assignment] = results[0]
        for (name, _), node in named.items():
            node.name = node.name or name
        return [read(variable) for variable in jaxpr.outvars]

    def _equation(self, equation: Any, args: list[Node], has_names: bool) -> list[Node]:
        name, params, graph = equation.primitive.name, equation.params, self.graph
        for aval in (variable.aval for variable in equation.outvars):
            if not any(jnp.issubdtype(aval.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
                raise InputError("it computes with complex or random numbers")
            if aval.ndim > 2 or "rows" in str(aval.shape[1:]):
                self.axes.is_flat = True
        if name in _CALLS:
            return self._call(equation, args, has_names)
        if name == "cond" and args[0].number is not None:
            return self._run(params["branches"][args[0].number], args[1:], has_names=False)
        if name == "scan" and isinstance(params["length"], int) and 0 < params["length"] <= _MOST_UNROLLED:
            return self._unrolled(equation, args)
        if folded := _folded(equation, args):
            return [*map(graph.constant, folded)]
        if name in _ELEMENTWISE:
            return [self._elementwise(name, args, params)]
        if results := self.axes.translate(equation, args):
            return results
        if name in ("while", "scan", "cond"):
            raise InputError(f"it has a loop or a branch (JAX's `{name}`) that cannot be unrolled")
        raise InputError(f"it uses JAX's `{name}` in a way that has no translation")

    def _call(self, equation: Any, args: list[Node], has_names: bool) -> list[Node]:
        """Translate a call, which is inlined unless PyTorch has the function."""
        graph, inner, result = self.graph, _body(equation), equation.outvars[0].aval
        if code := _counterpart(equation):
            if code.isidentifier():
                return [graph(code, *args)]
            operands = map(self.axes.whole, args, (variable.aval.shape for variable in equation.invars))
            return [graph.node(code, operands, result.shape, "b" if result.dtype == bool else "i")]
        if equation.primitive.name == "custom_jvp_call" and (rule := _own_rule(inner)):
            if rule in _BUILT_INS and args[0].number is None and (node := _BUILT_INS[rule](graph, *args)):
                return [node]
            # The tests hold every built-in to this: autograd of its value gives its rule's derivatives.
            with self._any_corner():
                return self._run(inner, args, has_names)
        if equation.primitive.name.startswith("custom_") and graph.differentiated and any(a.sources for a in args):
            raise _NeedsBackward
        # JAX keeps the trace of a compiled function, so its equations may show an earlier caller.
        return self._run(inner, args, has_names and equation.primitive.name != "jit")

    def _unrolled(self, scan: Any, args: list[Node]) -> list[Node]:
        """Translate each step of a loop in turn."""
        first, count, length = (scan.params[key] for key in ("num_consts", "num_carry", "length"))
        fixed, carried, stacks = args[:first], args[first : first + count], args[first + count :]
        shapes, steps = [variable.aval.shape for variable in scan.invars[first + count :]], {}
        for index in range(length)[:: -1 if scan.params["reverse"] else 1]:
            items = [self.axes.item(stack, shape, index) for stack, shape in zip(stacks, shapes, strict=True)]
            results = self._run(scan.params["jaxpr"], [*fixed, *carried, *items], has_names=False)
            carried, steps[index] = results[:count], results[count:]
        columns = zip(*(steps[index] for index in range(length)), strict=True)
        shapes = [variable.aval.shape for variable in scan.outvars[count:]]
        return [*carried, *(self.axes.stacked(items, shape) for items, shape in zip(columns, shapes, strict=True))]

    @contextlib.contextmanager
    def _any_corner(self) -> Iterator[None]:
        before, self.graph.any_corner = self.graph.any_corner, True
        yield
        self.graph.any_corner = before

    def _elementwise(self, name: str, args: list[Node], params: dict[str, Any]) -> Node:
        op, x = self.graph, args[0]
        if name in ("clamp", "cbrt") and op.differentiated and any(arg.sources for arg in args):
            raise _NeedsBackward
        match name:
            case "integer_pow" | "square":
                return op("pow", x, op.constant(np.asarray(params.get("y", 2), float if x.kind == "f" else int)))
            case "copy":
                return x
            case "polygamma":
                if x.number is None:
                    raise InputError("the order of its polygamma is not a constant")
                return op.node(f"torch.polygamma({int(x.number)}, {{0}})", args[1:])
            case "reduce_precision":
                bits = params["exponent_bits"], params["mantissa_bits"]
                if bits != (8, 7):
                    raise InputError("it rounds to a precision that is not bfloat16's")
                return self._converted(x, jnp.bfloat16)
            case "add_any":
                return op("add", *args)
            case "pow":
                return op("pow", x, self._converted(args[1], np.float32))
            case "div" if x.kind == "i":
                return op.node('torch.div({0}, {1}, rounding_mode="trunc")', [op.tensor(x), args[1]])
            case "select_n" if x.kind == "b":
                return op("where", x, args[2], args[1])
            case "select_n":
                chosen = args[1]
                for index, case in enumerate(args[2:], 1):
                    chosen = op("where", op("eq", x, index), case, chosen)
                return chosen
            case "convert_element_type":
                return self._converted(x, params["new_dtype"])
            case "clamp":
                return op("min", op("max", args[1], x), args[2])
            case "cbrt":
                return op("mul", op("sign", x), op("pow", op("abs", x), 1 / 3))
            case "round" if params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
                return op.node("torch.round({0})", args)
            case "round":
                return op.node("torch.trunc({0}) + torch.trunc(2 * torch.frac({0}))", args)
        return op(name, *args)

    def _converted(self, x: Node, dtype: Any) -> Node:
        """Cast a node. All floating-point work is in the inputs' dtype, but rounding to a narrower type is kept."""
        graph, dtype = self.graph, jnp.dtype(dtype)
        kind = "f" if jnp.issubdtype(dtype, jnp.floating) else "b" if dtype.kind == "b" else "i"
        if x.number is not None:
            return graph.constant(x.value if x.kind == kind else x.value.astype(dtype))
        if kind != "b" and dtype.itemsize < 4:
            if not re.fullmatch(r"b?float16|u?int8|int16", dtype.name):
                raise InputError(f"it computes in {dtype.name}")
            return graph.node(f"as_{kind}", [graph.node(f"{{0}}.to(torch.{dtype.name})", [x], kind=kind)], kind=kind)
        return x if x.kind == kind else graph.node(f"as_{kind}", [x], kind=kind)


def _live(jaxpr: Any) -> list[Any]:
    """Return the equations that the outputs need."""
    needed, equations = {id(variable) for variable in jaxpr.outvars}, []
    for equation in reversed(jaxpr.eqns):
        if any(id(variable) in needed for variable in equation.outvars):
            equations.append(equation)
            needed.update(map(id, equation.invars))
    return equations[::-1]


def _folded(equation: Any, args: list[Node]) -> list[np.ndarray] | None:
    """Compute an equation now, if its operands are constants and its results are numbers or short tables."""
    name, avals = equation.primitive.name, [variable.aval for variable in equation.invars]
    if not args or any(arg.op != "constant" for arg in args) or name in ("broadcast_in_dim", "reshape"):
        return None
    if name in _ELEMENTWISE and not any(arg.shape for arg in args):
        shapes = [() for _ in args]
    else:
        shapes, sizes = [aval.shape for aval in avals], [variable.aval.size for variable in equation.outvars]
        is_known = all(isinstance(size, int) for shape in (*shapes, sizes) for size in shape)
        if not is_known or max(sizes) > _MOST_FOLDED:
            return None
    operands = [
        np.broadcast_to(arg.value, shape).astype(aval.dtype)
        for arg, shape, aval in zip(args, shapes, avals, strict=True)
    ]
    results = equation.primitive.bind(*operands, **equation.params)
    return [np.asarray(result) for result in (results if equation.primitive.multiple_results else [results])]


def _body(call: Any) -> Any:
    return call.params["jaxpr"] if "jaxpr" in call.params else call.params["call_jaxpr"]


def _own_rule(body: Any) -> str | None:
    """Return the name of the function of actbench that this is the body of, as `with_derivatives` marks it."""
    scope = re.search(r"actbench\.[\w.]+\.(\w+)$", str(body.eqns[-1].source_info.name_stack)) if body.eqns else None
    return scope[1] if scope else None


def _counterpart(call: Any) -> str | None:
    """Return PyTorch's operation if the call is of one of JAX's own functions, and not of a user's with its name."""

    def identity(call: Any) -> list[Any]:
        """Where the function and its rule are defined, whether it wraps another rule, and which way it compares."""
        parts = [getattr(_body(call), "jaxpr", _body(call)), *filter(None, [call.params.get("jvp_jaxpr_fun")])]
        telling = set(re.findall(r"= (custom_\w+|l[et]\w*)", str(parts[0])))
        return [call.primitive.name, telling, *(part.debug_info.func_src_info for part in parts)]

    name = getattr(_body(call), "jaxpr", _body(call)).debug_info.func_name
    avals = [variable.aval for variable in call.invars]
    for function, code in _OF_JAX.get(name, ()):
        abstract = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals]
        with contextlib.suppress(TypeError, ValueError):
            reference = jax.make_jaxpr(function)(*abstract).eqns[-1]
            while reference.primitive.name == "jit" != call.primitive.name:
                reference = _body(reference).eqns[-1]
            if reference.primitive.name in _CALLS and identity(reference) == identity(call):
                return code
    return None
