"""This module finds the names that an activation's source gives its values. A jaxpr lacks them."""

import ast
import functools
import itertools
import linecache
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax

_PACKAGE = Path(__file__).parents[1]
_JAX = str(Path(jax.__file__).parent)
_INTERPRETERS = (str(_PACKAGE / "formulas" / "evaluation.py"), str(_PACKAGE / "translation"))
"""The code whose variables hold one value after another, and so say nothing about any."""
_RETURNED = "return"

Span = tuple[int | None, ...]


def assigned_to(equation: Any) -> tuple[str, Hashable] | None:
    """Return the variable that was being computed when an equation was traced, and a key for that one assignment.

    One call can make several equations. They have the same key, and the variable holds the result of the last.
    """
    if (traceback := equation.source_info.traceback) is None:
        return None
    frames = [frame for frame in zip(*traceback.raw_frames(), strict=True) if not frame[0].co_filename.startswith(_JAX)]
    for depth, (code, offset) in enumerate(frames):
        if code.co_filename.startswith(_INTERPRETERS):
            return None
        span = next(itertools.islice(code.co_positions(), max(0, offset // 2), None), ())
        name = _targets("".join(linecache.getlines(code.co_filename))).get(span)
        if name != _RETURNED:
            return (name, tuple(frames[depth:])) if name else None
    return None


@functools.lru_cache(maxsize=16)
def _targets(source: str) -> dict[Span, str]:
    """Return, by its place in the source, what becomes of each expression that is assigned to a name or returned."""
    try:
        statements = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return {}
    pairs: list[tuple[Any, ast.expr]] = []
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                pairs += zip((getattr(name, "id", None) for name in names), values, strict=False)
            case ast.Assign(targets=[ast.Name(id=name)], value=value) | ast.NamedExpr(ast.Name(id=name), value):
                pairs.append((name, value))
            case ast.Return(value=ast.expr() as value):
                pairs.append((_RETURNED, value))
    for name, value in pairs:  # The list grows by the branches of each conditional expression.
        pairs += [(name, value.body), (name, value.orelse)] if isinstance(value, ast.IfExp) else []
    return {(part.lineno, part.end_lineno, part.col_offset, part.end_col_offset): name for name, part in pairs if name}
