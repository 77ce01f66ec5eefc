"""This module parses a formula's text into a tree. It accepts only its own syntax, and runs nothing as Python."""

import difflib
import functools
import keyword
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from actbench.activations.declare import ACTIVATIONS, SETTINGS
from actbench.errors import InputError
from actbench.formulas import tree
from actbench.formulas.evaluation import ALIASES, BUILT_INS, CONSTANTS, UNARY, constant_value
from actbench.formulas.tree import COMPARISONS, CONDITIONS, GATED_INPUTS, Node, Z, call, has, input_names, number, walk

NAME = "[A-Za-z\u03b1-\u03c9][A-Za-z0-9_\u03b1-\u03c9]*"
_TOKEN = re.compile(
    rf"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<name>{NAME}|Φ)"
    r"|(?P<sign>\*\*|&&|[<>=!]=|[-+*/^(),<>=|&−·×≤≥≠²³])|(?P<other>\S)"
)
_SPELLINGS = {
    **{"**": "^", "−": "-", "·": "*", "×": "*", "≤": "<=", "≥": ">=", "≠": "!=", "&": "and", "&&": "and"},
    **{"π": "pi", "Φ": "Phi"},
}
KEYWORDS = ("if", "else", "and", "or", "not")
_SHOWN = 36
"""The number of characters that an error message shows on either side of a mistake."""
MAX_LENGTH = 1000
MAX_DEPTH = 50
MAX_EXPONENT = 100
_LARGEST, _SMALLEST = 3.4e38, 1.2e-38
"""The range of normal float32 numbers, which every constant must fit."""

_BINDING = tree.INFIX | {"if": tree.WHERE, "|": tree.OR}
_ARITY = {"pow": 2, "logaddexp": 2, "clip": 3, "where": 3, "integral": 1} | dict.fromkeys(UNARY, 1)
_FUNCTIONS = (*_ARITY, "max", "min", "piecewise", *BUILT_INS)
_OTHERWISE = ("true", "otherwise")
_RESERVED = ("x", "z", "ranges", "π", *SETTINGS, *CONSTANTS, *_OTHERWISE)


def parse(text: str, knobs: Collection[str] = (), gated: bool = False) -> Node:
    """Parse a formula.

    Args:
        text: A formula in the input z, which may also be called x.
        knobs: The names of its knobs.
        gated: Whether the inputs may instead be g and u, unless those are knobs.

    Returns:
        The formula's tree.

    Raises:
        InputError: The text has a mistake, which the message points at.
    """
    for name in knobs:
        if not re.fullmatch(NAME, name) or name in _RESERVED or keyword.iskeyword(name):
            raise InputError(f"{name!r} cannot name a knob. Use a word such as a, beta or tau.")
    if len(text) > MAX_LENGTH:
        raise InputError(f"the formula has {len(text):,} characters, and the limit is {MAX_LENGTH:,}")
    return _Parser(text, knobs, gated).whole()


class Token(NamedTuple):
    kind: str
    text: str
    at: int


def tokens(text: str) -> Iterator[Token]:
    """Yield the tokens. An illegal character becomes a token too, so that the parser reports the earliest mistake."""
    for match in _TOKEN.finditer(text):
        word = _SPELLINGS.get(match[0], match[0])
        if word in ("²", "³"):
            yield from (Token("sign", "^", match.start()), Token("number", "2" if word == "²" else "3", match.start()))
        else:
            yield Token("sign" if word in KEYWORDS else str(match.lastgroup), word, match.start())
    yield Token("end", "", len(text.rstrip()))


class _Parser:
    """A precedence-climbing parser. Every node is built by `_make`, which enforces the limits on depth and size."""

    def __init__(self, text: str, knobs: Collection[str], gated: bool) -> None:
        self._text = text
        self._knobs = knobs
        self._tokens = list(tokens(text))
        self._place = 0
        self._nesting = 0
        self._in_bars = False
        self._inputs = ("x", "z", *(name for name in GATED_INPUTS if gated and name not in knobs))
        self._input: str | None = None

    def whole(self) -> Node:
        node = self._expression()
        self._expect("")
        return node

    @property
    def _next(self) -> Token:
        return self._tokens[self._place]

    def _take(self) -> Token:
        token = self._next
        self._place += token.kind != "end"
        return token

    def _skip(self, text: str) -> bool:
        return self._next.text == text and bool(self._take())

    def _error(self, token: Token, message: str) -> InputError:
        """Return an error whose message quotes the text and points at the token."""
        at, start = token.at, max(0, token.at - _SHOWN)
        shown = "".join(char if char.isprintable() else " " if char.isspace() else "?" for char in self._text)
        before = "..." * (start > 0) + shown[start:at]
        after = shown[at : at + _SHOWN] + "..." * (len(shown) > at + _SHOWN)
        return InputError(f"column {at + 1}: {message}\n    {before}{after}\n    {' ' * len(before)}^")

    def _expect(self, text: str) -> None:
        if not self._skip(text):
            token = self._next
            if token.kind in ("number", "name") or token.text == "(":
                raise self._error(token, "an operator is missing. Write * for a product")
            raise self._unexpected(token, repr(text) if text else "an operator")

    def _unexpected(self, token: Token, wanted: str) -> InputError:
        if token.text.startswith("."):
            return self._error(token, "a formula has no attribute access. Call a function by its bare name")
        found = "the formula ends" if token.kind == "end" else f"found {token.text!r}"
        return self._error(token, f"expected {wanted}, but {found}")

    def _expression(self, floor: int = 0) -> Node:
        self._nesting += 1
        if self._nesting > MAX_DEPTH:
            raise self._error(self._next, f"the formula is nested more than {MAX_DEPTH} deep, which is the limit")
        left = self._operand()
        while (binding := _BINDING.get(self._next.text, 0)) > floor and not (self._in_bars and self._next.text == "|"):
            left = self._comparison(left) if binding == tree.COMPARISON else self._infix(left, self._take(), binding)
        self._nesting -= 1
        return left

    def _infix(self, left: Node, token: Token, binding: int) -> Node:
        if token.text == "if":
            condition = self._expression(tree.WHERE)
            self._expect("else")
            return self._make(token, "where", condition, left, self._expression())
        if token.text == "^":
            return self._power(token, left, self._expression(tree.SIGN))
        return self._make(token, "or" if token.text == "|" else token.text, left, self._expression(binding))

    def _power(self, token: Token, base: Node, exponent: Node) -> Node:
        if abs(size := constant_value(exponent) or 0) > MAX_EXPONENT:
            raise self._error(token, f"the exponent is {size:g}, and the limit is {MAX_EXPONENT} either way")
        return self._make(token, "exp", exponent) if base.value == "e" else self._make(token, "^", base, exponent)

    def _comparison(self, left: Node) -> Node:
        """Parse a comparison. A chain such as -1 < z < 1 becomes the conjunction of its links."""
        whole = None
        while self._next.text in COMPARISONS:
            token, right = self._take(), self._expression(tree.COMPARISON)
            link = self._make(token, token.text, left, right)
            whole, left = link if whole is None else self._make(token, "and", whole, link), right
        return whole or left

    def _operand(self) -> Node:
        token = self._take()
        match token.kind, token.text:
            case "number", text:
                return self._checked(token, number(float(text)))
            case "name", _:
                if self._next.text == ".":
                    raise self._unexpected(self._next, "")
                return self._call(token) if self._next.text == "(" else self._symbol(token)
            case _, "-":
                return self._make(token, "neg", self._expression(tree.SIGN))
            case _, "+":
                return self._expression(tree.SIGN)
            case _, "not":
                return self._make(token, "not", self._expression(tree.NOT))
            case _, "(" | "|":
                inner = self._enclosed(in_bars=token.text == "|")
                self._expect(")" if token.text == "(" else "|")
                return inner if token.text == "(" else self._make(token, "abs", inner)
        raise self._unexpected(token, "a number, a name or a bracket")

    def _enclosed(self, in_bars: bool = False) -> Node:
        outside, self._in_bars = self._in_bars, in_bars
        inner = self._expression()
        self._in_bars = outside
        return inner

    def _symbol(self, token: Token) -> Node:
        name = token.text
        if name in self._inputs:
            first = self._input = self._input or name
            if {first, name} == {"x", "z"}:
                raise self._error(token, f"the input is already called {first}. Use x or z, not both")
            if (first in GATED_INPUTS) != (name in GATED_INPUTS):
                knob = name if name in GATED_INPUTS else first
                raise self._error(
                    token,
                    f"{first} and {name} cannot both be inputs. A formula has the one input z, or the two inputs g and "
                    f"u of a gated unit. If {knob} is a knob, give it a value: {knob}=1",
                )
            return Node("z", value=name) if name in GATED_INPUTS else Z
        if name in self._knobs or name in CONSTANTS:
            return Node("knob" if name in self._knobs else "constant", value=name)
        if _function_name(name):
            raise self._error(token, f"{name} is a function. Write {name}(z), or give it a value if it is a knob")
        known = ", ".join(dict.fromkeys([*(GATED_INPUTS if self._input in GATED_INPUTS else ["z"]), *self._knobs]))
        raise self._error(token, f"unknown symbol {name!r}. This formula has {known}. A knob needs a value: {name}=1")

    def _call(self, token: Token) -> Node:
        if not (name := _function_name(token.text)):
            raise self._error(token, self._why_unknown(token.text))
        self._take()
        if name == "piecewise":
            return self._piecewise(token)
        args: list[Node] = []
        named: dict[str, Node] = {}
        while not (args or named) or self._skip(","):
            start = self._next
            if start.kind == "name" and self._tokens[self._place + 1].text == "=":
                free = [*BUILT_INS[name].knobs][max(0, len(args) - 1) :] if name in BUILT_INS else []
                if start.text not in free or start.text in named:
                    raise self._error(start, f"{name} has no further argument called {start.text}")
                self._place += 2
                named[start.text] = self._enclosed()
            elif named:
                raise self._error(start, "an argument without a name follows a named one")
            else:
                args.append(self._enclosed())
        self._expect(")")
        return self._activation(token, name, args, named) if name in BUILT_INS else self._function(token, name, args)

    def _function(self, token: Token, name: str, args: list[Node]) -> Node:
        wanted = _ARITY.get(name)
        if len(args) != wanted if wanted else len(args) < 2:
            amount = f"{wanted or 'at least 2'} argument{'s' * (wanted != 1)}"
            raise self._error(token, f"{name} takes {amount}, not {len(args)}")
        if name == "integral" and has(args[0], "integral"):
            raise self._error(token, "an integral cannot hold another")
        if name == "integral" and len(input_names(args[0])) > 1:
            raise self._error(token, "an integral runs along one input, so its slope may use g or u, but not both")
        if name == "pow":
            return self._power(token, *args)
        if wanted:
            return self._make(token, name, *args)
        return functools.reduce(lambda left, right: self._make(token, name, left, right), args)

    def _activation(self, token: Token, name: str, args: list[Node], named: dict[str, Node]) -> Node:
        """Build a call of a built-in. Its knobs become positional, and trailing ones at their defaults are dropped."""
        knobs = BUILT_INS[name].knobs
        if not 1 <= len(args) <= 1 + len(knobs):
            raise self._error(token, f"write {name}({', '.join(['z', *knobs])})")
        given = dict(zip(knobs, args[1:], strict=False)) | named
        for key, node in given.items():
            if (value := constant_value(node)) is not None and not knobs[key].low < value < knobs[key].high:
                raise self._error(token, f"{name} needs {knobs[key].rule(key)}, not {value:g}")
        defaults = [number(knob.default) for knob in knobs.values()]
        values = [given.get(key, default) for key, default in zip(knobs, defaults, strict=True)]
        while values and values[-1] == defaults[len(values) - 1]:
            values.pop()
        return self._make(token, name, args[0], *values)

    def _piecewise(self, token: Token) -> Node:
        """Parse piecewise((value, condition), ..., (value, True)), as SymPy spells it."""
        pieces = []
        while True:
            if not self._skip("("):
                raise self._error(self._next, "write piecewise((value, condition), ..., (value, True))")
            value = self._enclosed()
            self._expect(",")
            if self._next.text.lower() in _OTHERWISE:
                self._take()
                self._expect(")")
                self._expect(")")
                break
            pieces.append((self._enclosed(), value))
            self._expect(")")
            if not self._skip(","):
                raise self._error(self._next, "end piecewise with (value, True), so that every input has a value")
        return functools.reduce(lambda rest, piece: self._make(token, "where", *piece, rest), reversed(pieces), value)

    def _make(self, token: Token, op: str, *args: Node) -> Node:
        tested = args[:1] if op == "where" else args if op in ("and", "or", "not") else ()
        if any(arg.op not in CONDITIONS for arg in tested):
            raise self._error(token, f"{token.text!r} needs a condition, such as z > 0")
        if op == "/" and constant_value(args[1]) == 0:
            raise self._error(token, "this divides by zero")
        node = call(op, *args)
        if _depth(node) > MAX_DEPTH:
            raise self._error(token, f"the formula is more than {MAX_DEPTH} operations deep, which is the limit")
        # A chain of comparisons holds its middle twice, so nested chains could double the tree at every level.
        if op == "and" and sum(1 for _ in walk(node)) > MAX_LENGTH:
            raise self._error(token, f"the formula has more than {MAX_LENGTH:,} parts, which is the limit")
        return self._checked(token, node)

    def _checked(self, token: Token, node: Node) -> Node:
        value = constant_value(node)
        if value and not _SMALLEST <= abs(value) <= _LARGEST:
            raise self._error(token, "this is not a real number that float32 can hold")
        return node

    def _why_unknown(self, name: str) -> str:
        if name in (*self._inputs, *self._knobs, *CONSTANTS):
            return f"{name} is not a function. Write * for a product"
        if name in ACTIVATIONS.own:
            return f"{name} is a plugin's, and a formula calls built-in functions only"
        if found := ACTIVATIONS.builtin.get(name.lower()):
            if found.learn and found.kind == "pointwise":
                if not found.alias_of:
                    return f"{name} learns its knobs. Write out {found.formula!r}, and give the formula learn=True"
                return f"{name} learns a knob. Write {found.alias_of}(z, a), and give the formula a=0.25, learn=True"
            advice = ". Write gated(formula(...)), or use g and u" * found.gated
            return f"{name} is not a function of one number{advice}"
        nearest = difflib.get_close_matches(name.lower(), _FUNCTIONS, n=1)
        return f"unknown function {name!r}" + (f". Did you mean {nearest[0]!r}?" if nearest else "")


def _function_name(word: str) -> str | None:
    """Return a function's canonical name, ignoring case and resolving aliases, or None if there is no such function."""
    name = word if word in _FUNCTIONS else ALIASES.get(word.lower(), word.lower())
    return name if name in _FUNCTIONS else None


def _depth(node: Node) -> int:
    return 1 + max(map(_depth, node.args), default=-1)
