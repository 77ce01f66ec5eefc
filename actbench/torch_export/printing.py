"""This module writes an activation as the source of a PyTorch module named `Activation`."""

import ast
import collections
import keyword
import math
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from actbench.activations import ACTIVATIONS, Activation
from actbench.models.layers import Site
from actbench.torch_export.graph import CODE, COMPARISONS, Node, reachable
from actbench.torch_export.tracing import Traced, trace, trace_constraint
from actbench.version import VERSION

_LINE = 100
_LONGEST_EXPRESSION = 80
_RESERVED = (
    *("torch", "nn", "F", "Activation", "times", "super", "staticmethod", "ValueError"),
    *("self", "ctx", "grad", "dtype", "rows", "channels", *keyword.kwlist),
)
_OF_A_MODULE = re.compile(
    r"apply|b?float(16)?|buffers|children|compile|[cix]pu|cuda|double|eval|forward|half|modules|mtia|parameters|to|"
    r"train(ing)?|type|(add|call|dump|extra|get|load|named|raw|register|requires|set|share|state|to|zero|T)_.*"
)
"""The attributes that `nn.Module` has, which a parameter cannot be named after."""
_TIMES = '''def times(a, b):
    """Multiply two derivatives, taking 0 times infinity as 0."""
    product = a * b
    return torch.where(torch.isnan(product) & ((a == 0) | (b == 0)), 0, product)'''


class Names:
    """Hands out identifiers that are valid and distinct, whatever text they are made from."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = set(taken)

    def __call__(self, wish: str) -> str:
        stem = "".join(c if f"a{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", wish)).strip("_")
        name = stem = stem if stem.isidentifier() else f"x{stem}"
        for number in range(2, len(self.taken) + 3):
            if name not in self.taken:
                break
            name = f"{stem}{'_' * stem[-1].isdigit()}{number}"
        self.taken.add(name)
        return name


def attribute_names(activation: Activation) -> dict[str, str]:
    """Return the name of each learned knob's parameter. It is `raw_NAME` if the knob is computed from it."""
    names, knobs = Names(keyword.kwlist), activation.definition.knobs
    return {
        knob: names(f"raw_{knob}" if knobs[knob].is_bounded or _OF_A_MODULE.fullmatch(knob.strip("_")) else knob)
        for knob in activation.learned
    }


def module_source(
    activation: Activation,
    channels: int | None = None,
    learned: Mapping[str, np.ndarray] | None = None,
    origin: str = "",
) -> str:
    """Return the source of a file that defines `Activation` and needs only PyTorch.

    Args:
        activation: The activation, at the values of its fixed knobs.
        channels: The size of the input's last axis, if it is known.
        learned: The unconstrained numbers of the learned knobs. By default they are those that a run starts with.
        origin: A sentence for the docstring, on where those numbers come from.
    """
    traced = trace(activation, channels)
    if learned is None:
        start = Site(activation, activation.knobs, channels or 1)
        learned = {name: np.asarray(start.knobs[name][...]) for name in activation.learned}
    return _Printer(activation, traced).source(learned, channels, origin)


class _Printer:
    def __init__(self, activation: Activation, traced: Traced) -> None:
        self._activation, self._traced, self._names = activation, traced, Names(_RESERVED)
        definition = activation.definition
        self._inputs = [self._names(name) for name in (("g", "u") if activation.gated else ("z",))]
        self._knobs = {name: self._names(name) for name in activation.learned}
        own = self._inputs if activation.two_inputs else self._inputs[:1]
        self._arguments = dict(zip(traced.leaves, [*own, *self._knobs.values()], strict=True))
        is_gate = activation.gated and not definition.gated
        self._title = activation.name or (f"gated({definition.name})" if is_gate else definition.name)
        name = activation.name if (activation.name or "").isidentifier() else definition.name
        name = (definition.alias_of if activation.gated and definition.alias_of in ACTIVATIONS.builtin else name) or ""
        self._function = self._names(name.title().replace("_", "") + "Function" if traced.gradients else name)
        nodes = reachable([traced.value, *traced.gradients])
        self._has_times = any(node.op == "times" for node in nodes)
        tables = (node for node in nodes if node.op == "constant" and node.shape)
        self._tables = {node: self._names((node.name or "table").upper()) for node in tables}

    def source(self, learned: Mapping[str, np.ndarray], channels: int | None, origin: str) -> str:
        definitions = [_TIMES * self._has_times, self._definition(), self._module(learned, channels, origin)]
        code = "\n\n\n".join(filter(None, definitions))
        imports = {"torch": "import torch\n", "F": "import torch.nn.functional as F\n"}
        header = [
            _docstring(f"{self._title} for PyTorch, written by actbench {VERSION}."),
            "".join(line for name, line in imports.items() if f"{name}." in code) + "from torch import nn",
            *(f"{name} = {_table(node.value, 0)}" for node, name in self._tables.items()),
        ]
        return "\n\n".join(header) + f"\n\n\n{code}\n"

    @property
    def _is_one_call(self) -> bool:
        """Whether the function is the input, or one of PyTorch's on it. That computes in float32 by itself."""
        value = self._traced.value
        is_call = CODE.get(value.op, value.op).startswith(("F.", "torch."))
        is_call &= tuple(arg for arg in value.args if arg.number is None) == self._traced.leaves[:1]
        is_free = not (self._traced.gradients or self._traced.is_flat or self._traced.channels)
        return is_free and (is_call or value.op == "input")

    def _definition(self) -> str:
        """Return the definition of the function of the inputs and the learned knobs, unless the module needs none."""
        traced, arguments = self._traced, ", ".join(self._arguments.values())
        if self._is_one_call:
            return ""
        forward = self._body([traced.value])
        if not traced.gradients:
            return _block(f"def {self._function}({arguments}):", forward)
        saved = f"({arguments},)" if len(self._arguments) == 1 else arguments
        backward = [f"{saved} = ctx.saved_tensors", *self._body(traced.gradients)]
        return _block(
            f"class {self._function}(torch.autograd.Function):",
            [
                _docstring("The function with the derivatives that actbench trains with, which autograd may not give."),
                "",
                "@staticmethod",
                _block(f"def forward(ctx, {arguments}):", [f"ctx.save_for_backward({arguments})", *forward]),
                "",
                "@staticmethod",
                _block("def backward(ctx, grad):", backward),
            ],
        )

    def _module(self, learned: Mapping[str, np.ndarray], channels: int | None, origin: str) -> str:
        parts = [self._description(origin), ""]
        if learned:
            parts += [self._constructor(learned, channels), ""]
        return _block(
            "class Activation(nn.Module):",
            [*parts, _block(f"def forward(self, {', '.join(self._inputs)}):", self._forward())],
        )

    def _description(self, origin: str) -> str:
        activation = self._activation
        given = {name: value for name, value in activation.keywords.items() if name not in activation.learned}
        # An option that is no number and no single word may be a path of this machine.
        fixed = [
            f"{name} = {value!r}" for name, value in given.items() if re.fullmatch(r"[\w+-]+(\.\d\S*)?", str(value))
        ]
        formula = activation.definition.formula or activation.definition.name
        if activation.gated and not activation.definition.gated:
            formula = f"f(g) * u, where f(z) is {formula}"
        notes = [f"Here {', '.join(fixed)}."] * bool(fixed)
        notes += ["It is a gated unit: call it with both projections, x W and x V."] * activation.gated
        if activation.per_channel or activation.definition.kind == "vector":
            notes.append("The channels are the last axis, so a convolution's output needs movedim(1, -1).")
        notes += ["Its parameters are shared: use one instance at every site."] * activation.shared
        notes += [origin, "actbench trains the parameters without weight decay." * activation.learn]
        return _docstring(f"{formula}.", " ".join(filter(None, notes)))

    def _constructor(self, learned: Mapping[str, np.ndarray], channels: int | None) -> str:
        lines, is_sized = ["super().__init__()"], False
        for name, attribute in attribute_names(self._activation).items():
            raw, knob = np.asarray(learned[name], np.float32), self._activation.definition.knobs[name]
            if raw.ndim and (raw != raw.flat[0]).any():
                lines.append(f"self.{attribute} = nn.Parameter(torch.tensor({_table(raw, 8)}))")
                continue
            first, is_sized = raw.flat[0], is_sized or bool(raw.ndim)
            number = _number(first, as_float=True)
            tensor = f"torch.full((channels,), {number})" if raw.ndim else f"torch.tensor({number})"
            meaning = f"  # {self._knobs[name]} = {float(knob.constrain(jnp.asarray(first))):.6g}" * knob.is_bounded
            lines.append(f"self.{attribute} = nn.Parameter({tensor}){meaning}")
        size = (", channels" + f"={channels}" * bool(channels)) * is_sized
        return _block(f"def __init__(self{size}):", lines)

    def _forward(self) -> list[str]:
        activation, traced, first = self._activation, self._traced, self._inputs[0]
        by_u = " * u" * (activation.gated and not activation.two_inputs)
        if self._is_one_call:
            return [self._body([traced.value])[0] + by_u]
        lines = []
        if traced.channels:
            refusal = f'raise ValueError("This activation was written for {traced.channels} channels.")'
            lines.append(_block(f"if {first}.shape[-1] != {traced.channels}:", [refusal]))
        lines.append(f"dtype = torch.promote_types({first}.dtype, torch.float32)  # It computes in float32 or better.")
        for name, attribute in attribute_names(activation).items():
            raw, value = trace_constraint(activation.definition.knobs[name])
            (text,) = self._expressions([value], {raw: f"self.{attribute}.to(dtype)"}, [])
            lines.append(f"{self._knobs[name]} = {text}")
        passed = "torch.atleast_2d({}).flatten(0, -2).to(dtype)" if traced.is_flat else "{}.to(dtype)"
        arguments = [passed.format(name) if leaf.op == "input" else name for leaf, name in self._arguments.items()]
        call = f"{self._function}{'.apply' * bool(traced.gradients)}({', '.join(arguments)})"
        return [*lines, f"return {call}{f'.reshape({first}.shape)' * traced.is_flat}.to({first}.dtype){by_u}"]

    def _body(self, outputs: Sequence[Node]) -> list[str]:
        """Return the statements that compute the outputs and return them."""
        lines: list[str] = []
        results = self._expressions(outputs, self._arguments, lines)
        lines.append(f"return {', '.join(results)}")
        sizes = {"rows": f"rows = {self._inputs[0]}.shape[0]", "channels": f"channels = {self._inputs[0]}.shape[-1]"}
        return [line for size, line in sizes.items() if re.search(rf"\b{size}\b", "\n".join(lines))] + lines

    def _expressions(self, outputs: Sequence[Node], leaves: Mapping[Node, str], lines: list[str]) -> list[str]:
        """Return an expression for each output, and add to `lines` the assignments that these need.

        A value gets a variable if its source gave it one, if it is used twice, or to keep a line short.
        """
        nodes, names = reachable(outputs), Names(self._names.taken)
        texts: dict[Node, str] = {}
        uses = collections.Counter([*outputs, *(arg for node in nodes for arg in node.args)])

        def assign(node: Node, wish: str | None = None) -> None:
            name = names(wish or node.name or _usual_name(node))
            lines.append(f"{name} = {texts[node]}")
            texts[node] = name

        for node in nodes:
            if node.op in ("input", "knob"):
                texts[node] = leaves.get(node, "grad")
                continue
            if node.number is not None:
                texts[node] = _number(node.value[()])
                continue
            texts[node] = self._expression(node, texts)
            for arg in sorted(dict.fromkeys(node.args), key=lambda arg: -len(texts[arg])):
                if len(texts[node]) > _LONGEST_EXPRESSION and arg.args and not texts[arg].isidentifier():
                    assign(arg)
                    texts[node] = self._expression(node, texts)
            is_glance = node.op in COMPARISONS and all(not arg.args for arg in node.args)
            is_shared = uses[node] > 1 and not (is_glance or node.op.startswith("tensor_"))
            if is_shared or (node.name and node not in outputs):
                assign(node)
        for leaf, node in zip(leaves, outputs, strict=False) if len(outputs) > 1 else ():
            if not texts[node].isidentifier():
                assign(node, f"grad_{leaves[leaf]}")
        return [texts[node] for node in outputs]

    def _expression(self, node: Node, texts: Mapping[Node, str]) -> str:
        like = self._inputs[0]
        if node.op == "constant":
            dtype = {"f": "", "i": ", dtype=torch.long", "b": ", dtype=torch.bool"}[node.kind]
            return f"{like}.new_tensor({self._tables[node]}{dtype})"
        text = CODE.get(node.op, node.op).format(*(f"({texts[arg]})" for arg in node.args), like=like)
        # Python's own printer leaves out the brackets that are not needed.
        return ast.unparse(ast.parse(text, mode="eval")).replace("'", '"')


def _usual_name(node: Node) -> str:
    if node.kind != "f":
        return "mask" if node.kind == "b" else "index"
    call = re.match(r"(?:torch|F)\.(\w+)\(\{0\}\)", CODE.get(node.op, ""))
    return "table" if node.op == "constant" else {"abs": "size"}.get(call[1], call[1]) if call else "t"


def _number(value: np.generic, as_float: bool = False) -> str:
    """Return the shortest literal that gives this number back in its own precision."""
    if not isinstance(value, np.floating):
        return repr(value.item())
    number = float(str(value))
    if not math.isfinite(number):
        return "torch.nan" if math.isnan(number) else "-" * (number < 0) + "torch.inf"
    if abs(number) > float(np.finfo(value.dtype).max):  # The shortest digits of the largest number lie beyond it.
        return repr(float(value))
    return repr(number) if as_float else repr(number + 0.0).removesuffix(".0")


def _table(array: np.ndarray, indent: int) -> str:
    """Return nested lists of numbers, on several lines if they are long."""

    def nested(part: Any) -> str:
        return f"[{', '.join(map(nested, part))}]" if np.ndim(part) else _number(part, as_float=True)

    text = nested(array)
    if len(text) <= _LINE // 2:
        return text
    lines = textwrap.wrap(f"{text[1:-1]},", _LINE - indent - 4, break_on_hyphens=False)
    return _block("[", lines) + "\n]"


def _block(head: str, lines: Iterable[str]) -> str:
    return head + "\n" + textwrap.indent("\n".join(lines), "    ")


def _docstring(*paragraphs: str) -> str:
    """Return a docstring in which any text stays text: it can neither end the string nor form an escape."""

    def escaped(line: str) -> str:
        line = "".join(c if c.isprintable() and c != "\\" else c.encode("unicode_escape").decode() for c in line)
        return re.sub(r'^"|"(?="|$)', r'\\"', line)

    wrapped = (textwrap.wrap(text, _LINE - 10, break_long_words=False, break_on_hyphens=False) for text in paragraphs)
    text = "\n\n".join("\n".join(map(escaped, lines)) for lines in wrapped if lines)
    return f'"""{text}\n"""' if "\n" in text else f'"""{text}"""'
