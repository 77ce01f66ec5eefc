import ast
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

import actbench
from actbench import InputError
from actbench.formulas.define import prepared
from actbench.formulas.parser import parse
from actbench.formulas.tree import to_text
from actbench.formulas.typeset import to_latex, to_mathml
from actbench.records.manifest import Formula
from actbench.resolve import resolve

KNOBS = ("a", "tau", "b_1", "β")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("x**2+ (x)", "z^2 + z"),
        ("-z^2", "-(z^2)"),
        ("z^-2^3", "z^(-(2^3))"),
        ("z - a - 1", "(z - a) - 1"),
        ("z / a * 2", "(z / a) * 2"),
        ("e^z + ln(z) + arctan(z) + ReLU(z)", "exp(z) + log(z) + atan(z) + relu(z)"),
        ("|z - |a|| · π − z²", "abs(z - abs(a)) * pi - z^2"),
        ("max(z, a, 1.0)", "max(max(z, a), 1)"),
        ("smooth_leaky(z, tau=a)", "smooth_leaky(z, 0.1, a)"),
        ("elu(z, alpha=1)", "elu(z)"),
        ("z if z > 0 else a if z > -1 else 1", "where(z > 0, z, where(z > -1, a, 1))"),
        ("Piecewise((0, z < 0), (z, 0 <= z < 1), (1, True))", "0 if z < 0 else z if 0 <= z and z < 1 else 1"),
        ("where((z < 0) | (z > 1) & (z < 2), z, 0)", "z if z < 0 or (z > 1 and z < 2) else 0"),
    ],
)
def test_spellings_of_one_formula(typed, meant):
    assert parse(typed, KNOBS) == parse(meant, KNOBS)


@pytest.mark.parametrize(
    ("text", "column", "cause"),
    [
        ("jnp.exp(z)", 4, "no attribute access"),
        ("(z).real", 4, "no attribute access"),
        ("z * open(z)", 5, "unknown function 'open'"),
        ("sigmod(z)", 1, "Did you mean 'sigmoid'"),
        ("z * beta", 5, "unknown symbol 'beta'"),
        ("z + 'a'", 5, "expected a number"),
        ("z[0]", 2, "found '['"),
        ("_z", 1, "found '_'"),
        ("2z", 2, "Write * for a product"),
        ("z * (1 + z", 11, "expected ')'"),
        ("", 1, "the formula ends"),
        ("x * z", 5, "not both"),
        ("exp(z, 1)", 1, "takes 1 argument"),
        ("elu(z, beta=1)", 8, "no further argument"),
        ("elu(z, -1)", 1, "alpha > 0"),
        ("swiglu(z)", 1, "gated(formula(...))"),
        ("prelu(z)", 1, "learn=True"),
        ("where(z, 1, 0)", 1, "needs a condition"),
        ("piecewise((z, z > 0))", 21, "(value, True)"),
        ("z / (1 - 1)", 3, "divides by zero"),
        ("z + log(0)", 5, "not a real number"),
        ("z * 1e999", 5, "float32"),
        ("z * 9^9^9", 6, "the limit is 100"),
        ("z * 99^99", 7, "float32"),
        ("pow(z, 101)", 1, "the limit is 100"),
        ("integral(integral(z))", 1, "cannot hold another"),
    ],
)
def test_a_mistake_is_pointed_at(text, column, cause):
    with pytest.raises(InputError, match=re.escape(cause)) as caught:
        parse(text, KNOBS)
    message, shown, pointer = str(caught.value).split("\n")
    assert message.startswith(f"column {column}: ")
    assert (shown, pointer) == (f"    {text}", " " * (3 + column) + "^")


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("z" + " " * 1000, "limit is 1,000"),
        ("(" * 400 + "z" + ")" * 400, "more than 50 deep"),
        ("-" * 900 + "z", "more than 50 deep"),
        ("z" + "+z" * 400, "more than 50 operations"),
        ("(0<" * 20 + "z" + "<1)" * 20, "1,000 parts"),
    ],
    ids=["long", "brackets", "signs", "chain", "doubling"],
)
def test_limits(text, limit):
    with pytest.raises(InputError, match=limit):
        parse(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("formula(z * tanh(z))", "with the quotes"),
        ("formula(a=1)", "one formula in quotes"),
        ('formula("1 + 2")', "does not use its input"),
        ('formula("z", a=1)', "does not occur"),
        ('formula("z * e", e=1)', "cannot name a knob"),
        ('formula("z * a", a="b")', "must be a number"),
        ('formula("z * a", a=2, ranges={"a": (0, 1)})', "0 < a < 1"),
        ('formula("z * a", a=2, ranges={"b": (0, 1)})', "unknown knob 'b'"),
        ('formula("z * a", a=2, ranges=(0, 1))', "write ranges="),
        ('formula("elu(z, a - 1)", a=0.5)', "alpha of elu"),
        ('formula("z", learn=True)', "no knobs to learn"),
        ('formula("z", name="")', "name must be"),
    ],
)
def test_bad_arguments(text, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        resolve(text)


def test_no_code_that_a_formula_passes_through_runs_text():
    package = Path(actbench.__file__).parent
    files = [file for part in ("formulas", "formulas/design", "search") for file in (package / part).glob("*.py")]
    calls = {
        ast.unparse(n.func) for file in files for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.Call)
    }
    assert "sp.integrate" in calls
    assert not {name.rpartition(".")[2] for name in calls} & {"eval", "exec", "sympify", "parse_expr", "lambdify", "S"}


PIECES = [*"z()+-*/^,|<>=.[]'_\\{}$ \n", "x", "a", "β", "e", "0", "9", "1e9", "**", "if", "else", "and", "not", "True"]
PIECES += [f"{name}(" for name in ("exp", "log", "max", "where", "piecewise", "elu", "integral", "pow")] + ["alpha="]
WELL_FORMED = st.recursive(
    st.sampled_from(["z", "z", *KNOBS, "pi", "0", "1", "2", "0.5", "1e-7", "exp(z)", "exp(-z)"]),
    lambda parts: st.builds(
        str.format,
        st.sampled_from(
            [f"{{}} {op} {{}}" for op in "+-*/^<"]
            + [f"{name}({{}})" for name in ("", "-", "exp", "log", "tanh", "sqrt", "sigmoid", "cosh", "integral")]
            + ["({} if {} > {} else z)", "swish({}, {})", "|{}|", "(not {} == {})"]
        ),
        *[parts] * 3,
    ),
    max_leaves=20,
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.one_of(st.text(max_size=30), st.lists(st.sampled_from(PIECES), max_size=14).map("".join), WELL_FORMED))
def test_any_text_is_refused_or_prints_back_to_itself(text):
    try:
        tree, refusal = parse(text, KNOBS), ""
    except InputError as error:
        tree, refusal = None, str(error)
    if tree is None:
        assert re.fullmatch(r"column \d+: .*\n.*\n *\^", refusal)
        return
    assert parse(to_text(tree), KNOBS) == tree
    formula = Formula(text=text, latex=to_latex(tree), mathml=to_mathml(tree))
    assert ElementTree.fromstring(f"<math>{formula.mathml}</math>")[0].tag.startswith("m")
    assert formula.latex.count(r"\left") == formula.latex.count(r"\right")
    assert to_text(prepared(tree))


def test_latex():
    assert to_latex(parse("(a + z)^2 / sqrt(b_1) - 2 * -z", KNOBS)) == (
        r"\frac{\left(a + z\right)^{2}}{\sqrt{b_{1}}} - 2\,\left(-z\right)"
    )
    assert to_latex(parse("z * 2 if z >= 0 else integral(e^z)")) == (
        r"\left\{\begin{array}{ll} z \cdot 2 & z \ge 0 \\ \int _{0}^{z} e^{t}\,dt & \mbox{otherwise} \end{array}\right."
    )


@pytest.mark.parametrize("markup", [{"latex": r"\input{a}"}, {"latex": "^^5c"}, {"mathml": "<b>z</b>"}])
def test_a_record_holds_no_other_markup(markup):
    with pytest.raises(ValidationError):
        Formula(**{"text": "z", "latex": "z", "mathml": "<mi>z</mi>"} | markup)
