"""Any formula is refused or can be traced, and its values are those that mpmath gives its text."""

import math

import jax
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actbench import InputError
from actbench.formulas.evaluation import BUILT_INS, UNARY
from actbench.formulas.parser import parse
from actbench.formulas.tree import to_text
from actbench.resolve import resolve
from tests.fuzz.values import NUMBERS, damaged, examples, filled

OPERATORS = [f"{{}} {op} {{}}" for op in ("+", "-", "*", "/", "**")] + ["({})", "-{}", "({} if {} > {} else z)"]
CALLS = [f"{name}({{}})" for name in (*UNARY, *BUILT_INS)]
RARE = [
    *(f"{name}({{}}, {{}})" for name in ("max", "min", "pow", "logaddexp", "swish", "elu", "smooth_leaky")),
    *("clip({}, {}, {})", "where({} <= {}, {}, 1)", "piecewise(({}, {} != {}), (0, True))", "|{}|", "{}²"),
    *("({} < {} < {})", "(not {} == {} or {} > 0)", "1 / (1 + exp(-{}))", "log(1 + exp({}))", "({})^100"),
]
ANY = st.recursive(
    st.sampled_from(["z", "z", "a", "e", "pi", "1", "2"]) | NUMBERS,
    lambda inner: st.one_of([filled(forms, inner, inner, inner) for forms in (OPERATORS, CALLS, RARE)]),
    max_leaves=12,
)


@examples(40)
@given(damaged(ANY), st.sampled_from(["0.5", "0.5, learn=True", "-2"]) | NUMBERS)
def test_any_formula_is_refused_or_has_a_gradient_and_prints_back_to_itself(text, knob):
    try:
        activation = resolve(f"formula({f'z * a + {text}'!r}, a={knob})")
    except InputError:
        return
    z = jax.ShapeDtypeStruct((3,), np.float32)
    assert jax.eval_shape(jax.grad(lambda z: activation(z).sum()), z) == z
    tree = parse(f"z * a + {text}", ["a"])
    assert parse(activation.definition.written.text, ["a"]) == tree


def functions(library):
    return {
        **{name: getattr(library, name) for name in ("exp", "log", "sqrt", "tanh", "cosh", "sinh", "erf", "sin")},
        "sigmoid": lambda u: 1 / (1 + library.exp(-u)),
        "softplus": lambda u: library.log(1 + library.exp(u)),
        "relu": lambda u: max(u, 0),
        "abs": abs,
    }


# These are the shapes that the rewrites for stability look for.
REWRITTEN = [
    *("{0} / (1 + exp({1}))", "exp({0}) / (1 + exp({0}))", "log(1 + exp({0}))", "log(exp({0}) + exp({1}))"),
    *("(exp({0}) - 1)", "(1 - exp({0}))", "log(1 + {0})", "log(cosh({0}))", "(softplus({0}) - log(2))"),
    *("(1 + erf({0}))", "(1 - sigmoid({0}))", "(1 + tanh({0}))", "(1 - tanh({0})**2)", "log(sigmoid({0}))"),
    *("(exp({0}) - exp(-{0})) / (exp({0}) + exp(-{0}))", "{0} * sigmoid({0})", "(1 + exp({0}))**-2", "({0})**2"),
    *("(exp({0}) - 1) / (exp({0}) + 1)", "sqrt({0}**2 + 1)", "exp({0}) * exp({1})", "exp({0}) / exp({1})"),
]
PYTHON = st.recursive(
    st.sampled_from(["z", "z", "z", "a", "1", "2", "0.5", "3"]),
    lambda inner: st.one_of(
        [
            filled(forms, inner, inner, inner)
            for forms in (OPERATORS[:4] + OPERATORS[5:7], [f"{name}({{}})" for name in functions(mpmath)], REWRITTEN)
        ]
    ),
    max_leaves=10,
)
POINTS = (-2.3, -0.61, 0.37, 1.7)


def by_python(text, library, z):
    """Return the value that Python gives the text, or NaN where it is undefined or too large."""
    try:
        return float(eval(text, {**functions(library), "z": z, "a": 0.75}))
    except (ArithmeticError, ValueError, TypeError):
        return np.nan


@examples(30)
@given(PYTHON)
def test_a_formula_and_its_printed_form_have_the_values_that_python_gives_them(text):
    text = f"{text} + a * z"
    try:
        activation = resolve(f"formula({text!r}, a=0.75)")
    except InputError:
        return
    with jax.enable_x64():
        found = np.asarray(activation(np.array(POINTS)))
    printed = to_text(parse(text, ["a"])).replace("^", "**")
    for z, value in zip(POINTS, found, strict=True):
        if not np.isfinite(plain := by_python(text, math, z)):
            continue
        with mpmath.workdps(50):
            true = by_python(text, mpmath, mpmath.mpf(z))
        if abs(plain - true) <= 1e-13 * abs(true) < 1e-7:  # Elsewhere rounding alone decides the value.
            assert value == pytest.approx(true, rel=1e-7, abs=1e-9)
            assert by_python(printed, math, z) == plain
