"""This module parses names with arguments, such as `smooth_leaky(a=0.1)`. Nothing in them is ever evaluated."""

import ast
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from actbench.errors import InputError

MAX_LENGTH = 2000
_WORDS = {"true": True, "false": False}


@dataclass(frozen=True)
class Spec:
    """A name and its arguments.

    An argument is a number, a boolean, None, a string, a tuple of those, or another call. A bare word is a string,
    so `norm=layer` and `norm="layer"` are the same. `{"a": 1}` is the call `dict(a=1)`.
    """

    name: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def text(self) -> str:
        """The spec as text, which is the same for all spellings that differ in spaces, quotes or keywords' order."""
        arguments = [*map(_text, self.args), *(f"{key}={_text(value)}" for key, value in sorted(self.kwargs.items()))]
        return f"{self.name}({', '.join(arguments)})" if arguments else self.name


def _text(value: Any) -> str:
    if isinstance(value, Spec) and value.name == "dict" and not value.args:
        return f"{{{', '.join(f'{key!r}: {_text(item)}' for key, item in value.kwargs.items())}}}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, float) and math.isinf(value):
        return repr(value).replace("inf", "1e999")
    return value.text if isinstance(value, Spec) else repr(value)


def parse_spec(text: str) -> Spec:
    """Read `name` or `name(value, key=value, ...)`."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"{text[:40]!r}... has {len(text):,} characters; the limit is {MAX_LENGTH:,}")
    try:
        node = ast.parse(text.strip(), mode="eval").body
        return Spec(node.id) if isinstance(node, ast.Name) else _call(node)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else error
        form = (
            'formula("z * tanh(a * z)", a=0.5), with the quotes'
            if "formula" in text
            else 'llama(pretrained="OWNER/NAME"), with the quotes'
            if "pretrained" in text
            else 'torch("mine.py:QELU", alpha=0.5), with the quotes'
            if "torch" in text
            else "name or name(key=value, ...)"
        )
        raise InputError(f"cannot read {text!r}: {cause}. Write {form}.") from None


def _call(node: ast.expr) -> Spec:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        raise ValueError(f"{ast.unparse(node)} is not a plain name")
    kwargs = {}
    for keyword in node.keywords:
        if keyword.arg is None or keyword.arg in kwargs:
            raise ValueError(f"{keyword.arg} is given twice" if keyword.arg else "** is not allowed")
        kwargs[keyword.arg] = _value(keyword.value)
    return Spec(node.func.id, tuple(_value(arg) for arg in node.args), kwargs)


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() as value) | ast.UnaryOp(operand=ast.Constant(value=int() as value)) if (
            value > sys.float_info.max
        ):
            raise ValueError("a number is too large for a float")
        case ast.Constant(value=bool() | int() | float() | str() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=ast.Constant(value=int() | float())):
            return ast.literal_eval(node)
        case ast.Name(id=word):
            return _WORDS.get(word, word)
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(_value(item) for item in items)
        case ast.Call():
            return _call(node)
        case ast.Dict(keys=keys, values=values) if None not in keys:
            names = [_value(key) for key in keys if key]
            if all(isinstance(name, str) for name in names) and len(set(names)) == len(names):
                return Spec("dict", (), dict(zip(names, map(_value, values), strict=True)))
    raise ValueError(f"{ast.unparse(node)} is not a plain value")


def split_list(text: str) -> list[str]:
    """Split a list at the commas outside brackets and quotes, and drop its own brackets and its items' quotes."""
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1]
    items, depth, quote, is_escaped = [""], 0, "", False
    for char in text:
        if quote:
            quote = "" if char == quote and not is_escaped else quote
            is_escaped = char == "\\" and not is_escaped
        elif char in "'\"":
            quote = char
        else:
            depth += (char in "([{") - (char in ")]}")
        if char == "," and depth == 0 and not quote:
            items.append("")
        else:
            items[-1] += char
    return [unquote(item) for item in items if item.strip()]


def unquote(text: str) -> str:
    """Return the text without surrounding space and one pair of surrounding quotes."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
