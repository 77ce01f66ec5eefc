"""This module typesets a tree as LaTeX that needs no package, and as MathML that a browser shows without a script."""

import re
import unicodedata
from collections.abc import Iterator

from actbench.formulas import tree
from actbench.formulas.tree import ATOM, COMPARISON, NOT, POWER, PRODUCT, SUM, WHERE, Node, in_z
from actbench.records.manifest import GREEK

_LETTERS = {name: unicodedata.lookup(f"GREEK SMALL LETTER {name.replace('lambda', 'lamda')}") for name in GREEK}
_LETTERS["Phi"] = "Φ"
_NAMES = {letter: name for name, letter in _LETTERS.items()}
_SIGNS = {
    "-": ("-", "−"),
    "<": ("<", "&lt;"),
    ">": (">", "&gt;"),
    "<=": (r"\le ", "≤"),
    ">=": (r"\ge ", "≥"),
    "==": ("=", "="),
    "!=": (r"\ne ", "≠"),
    "and": (r"\wedge ", "∧"),
    "or": (r"\vee ", "\N{LOGICAL OR}"),
    "not": (r"\neg ", "¬"),
    "*": (r"\cdot ", "⋅"),
}
_SHAPES = {
    "row": ("%s", "<mrow>%s</mrow>"),
    "number": ("%s", "<mn>%s</mn>"),
    "letter": ("%s", "<mi>%s</mi>"),
    "word": (r"\mathrm{%s}", "<mi>%s</mi>"),
    "text": (r"\mbox{%s}", "<mtext>%s</mtext>"),
    "sign": (" %s ", "<mo>%s</mo>"),
    "prefix": ("%s", "<mo>%s</mo>"),
    "commas": ("%s, %s", "%s<mo>,</mo>%s"),
    "beside": (r"%s\,%s", "<mrow>%s<mtext>\N{THIN SPACE}</mtext>%s</mrow>"),
    "()": (r"\left(%s\right)", "<mrow><mo>(</mo>%s<mo>)</mo></mrow>"),
    "[]": (r"\left[%s\right]", "<mrow><mo>[</mo>%s<mo>]</mo></mrow>"),
    "abs": (r"\left|%s\right|", "<mrow><mo>|</mo>%s<mo>|</mo></mrow>"),
    "/": (r"\frac{%s}{%s}", "<mfrac>%s%s</mfrac>"),
    "^": ("%s^{%s}", "<msup>%s%s</msup>"),
    "_": ("%s_{%s}", "<msub>%s%s</msub>"),
    "sqrt": (r"\sqrt{%s}", "<msqrt>%s</msqrt>"),
    "integral": (
        r"\int _{0}^{%s} %s\,dt",
        "<mrow><msubsup><mo>∫</mo><mn>0</mn><mi>%s</mi></msubsup>%s<mi>d</mi><mi>t</mi></mrow>",
    ),
    "case": (r"%s & %s \\ ", "<mtr><mtd>%s</mtd><mtd>%s</mtd></mtr>"),
    "cases": (r"\left\{\begin{array}{ll} %s\end{array}\right.", "<mrow><mo>{</mo><mtable>%s</mtable></mrow>"),
}


def to_latex(node: Node) -> str:
    return re.sub(" +", " ", _Setter(0).set(node)).replace(r" \\ \end", r" \end").strip()


def to_mathml(node: Node) -> str:
    return _Setter(1).set(node)


class _Setter:
    """A typesetter of trees. `notation` indexes the pairs in the tables above: 0 for LaTeX and 1 for MathML."""

    def __init__(self, notation: int, variable: str = "z") -> None:
        self._notation = notation
        self._variable = variable

    def set(self, node: Node, floor: int = WHERE) -> str:
        text, own = self._bare(node), tree.level(node)
        # A fraction needs brackets only under an exponent, and a sign wherever a sum does.
        own = {"/": POWER, "exp": POWER, "neg": SUM, "integral": SUM}.get(node.op, own)
        if node.op == "number" and (node.value < 0 or "e" in repr(node.value)):
            own = SUM
        return self._shape("()", text) if own < floor else text

    def _shape(self, name: str, *parts: str) -> str:
        return _SHAPES[name][self._notation] % parts

    def _sign(self, op: str, shape: str = "sign") -> str:
        return self._shape(shape, _SIGNS.get(op, (op, op))[self._notation])

    def _bare(self, node: Node) -> str:
        args, own, shape = node.args, tree.level(node), self._shape
        match node.op:
            case "z" | "knob" | "constant":
                return self._name(node.value or self._variable)
            case "number":
                return self._number(node.value)
            case "/" | "sqrt" | "abs":
                return shape(node.op, *map(self.set, args))
            case "^":
                return shape("^", self.set(args[0], ATOM), self.set(args[1]))
            case "exp":
                return shape("^", self._name("e"), self.set(args[0]))
            case "neg" | "not":
                sign, floor = ("-", PRODUCT) if node.op == "neg" else ("not", NOT)
                return shape("row", self._sign(sign, "prefix") + self.set(args[0], floor))
            case "*":
                left = self._factor(args[0], SUM if args[0].op in ("neg", "number") else PRODUCT)
                right = self._factor(args[1], PRODUCT)
                needs_dot = re.match(r"(<[^>]*>|\\frac\{)*\d", right)
                return shape("row", left + self._sign("*") + right) if needs_dot else shape("beside", left, right)
            case "where":
                return shape("cases", "".join(self._cases(node)))
            case "integral":
                name, slope = in_z(args[0])
                return shape("integral", name, _Setter(self._notation, "t").set(slope, PRODUCT))
            case op if own < ATOM:
                left, right = self.set(args[0], own + (own == COMPARISON)), self.set(args[1], own + 1)
                return shape("row", left + self._sign(op) + right)
        listed = self.set(args[0])
        for arg in args[1:]:
            listed = shape("commas", listed, self.set(arg))
        name = {"sigmoid": "sigma"}.get(node.op, node.op)
        return shape("row", (self._name(name) if name in _LETTERS else self._word(name)) + shape("()", listed))

    def _factor(self, node: Node, floor: int) -> str:
        """Typeset a factor of a product. A condition used as a number is put in Iverson brackets."""
        return self._shape("[]", self.set(node)) if WHERE < tree.level(node) < SUM else self.set(node, floor)

    def _cases(self, node: Node) -> Iterator[str]:
        while node.op == "where":
            condition, value, node = node.args
            yield self._shape("case", self.set(value), self.set(condition))
        yield self._shape("case", self.set(node), self._shape("text", "otherwise"))

    def _number(self, value: float) -> str:
        mantissa, _, exponent = tree.digits(abs(value)).partition("e")
        text = self._shape("number", mantissa)
        if exponent:
            text += self._sign("*") + self._shape("^", self._shape("number", "10"), self._number(float(exponent)))
        return self._shape("row", self._sign("-", "prefix") * (value < 0) + text)

    def _name(self, name: str) -> str:
        if indexed := re.fullmatch(r"([^\d_]+)_?(\d+)", name):
            return self._shape("_", self._name(indexed[1]), self._shape("number", indexed[2]))
        name = _NAMES.get(name, name)
        if name in _LETTERS:
            return self._shape("letter", (f"\\{name} ", _LETTERS[name])[self._notation])
        return self._shape("letter", name) if len(name) == 1 and name.isascii() else self._word(name)

    def _word(self, name: str) -> str:
        spelled = "".join(char if char.isascii() else _NAMES.get(char, "o") for char in name).replace("_", r"\_")
        return self._shape("word", (spelled, name)[self._notation])
