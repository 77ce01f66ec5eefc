import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from actbench import InputError, get_activation
from actbench.activations import Activation
from actbench.activations.curve import Curve
from actbench.formulas.define import definition_of, knobs_of
from actbench.formulas.design import (
    NoClosedForm,
    Wishes,
    asking_sympy,
    assess,
    integrate,
    plugin_source,
    require_identifier,
    verify,
)
from actbench.formulas.parser import parse
from actbench.formulas.tree import Z
from actbench.lab import check
from actbench.lab.anatomy import anatomy
from actbench.plugins import load_plugins
from actbench.resolve import resolve
from scripts.support.exact import exact, integral
from scripts.support.slopes import SIZES, SLOPES
from tests.cli.test_lab import invoke

pytestmark = pytest.mark.usefixtures("quick_compilation")
INPUTS = np.concatenate([SIZES, np.negative(SIZES)]).astype(np.float32)


def value_and_slope(text):
    return jax.jit(jax.vmap(jax.value_and_grad(get_activation(text))))(INPUTS)


@pytest.fixture
def load(tmp_path):
    def write_and_load(source):
        (tmp_path / "written.py").write_text(source)
        load_plugins([tmp_path / "written.py"])

    yield write_and_load
    load_plugins([])


@pytest.mark.slow
def test_the_slope_of_smooth_leaky_gives_smooth_leaky(tmp_path, load):
    slope = ("--slope", "a + (1 - a) * sigmoid(z / tau)", "--knob", "a=0.1", "--knob", "tau=1")
    result = invoke("design", *slope, "--max-curvature", 0.2, "--monotonic", "--write", tmp_path / "new.py", "--json")
    found = json.loads(result.stdout)
    assert (found["closed_form"], found["check"]["passed"], result.exit_code) == (True, True, 1)
    assert [(item["holds"], item["found"]) for item in found["requirements"]] == [
        (True, "increasing"),
        (False, "0.225 at z = 0"),
    ]
    assert r"\frac{z}{\tau }" in found["latex"]
    load((tmp_path / "new.py").read_text())
    for text in (found["activation"], "designed"):
        np.testing.assert_allclose(value_and_slope(text), value_and_slope("smooth_leaky"), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("slope", SLOPES)
def test_ten_slopes_agree_with_mpmath(slope):
    breaks, step, reach = SLOPES[slope]
    z = INPUTS[np.abs(INPUTS) <= np.float32(reach)]
    activation = integrate(parse(slope), {}, seconds=1).activation
    np.testing.assert_allclose(jax.jit(activation)(z), integral(exact(slope), z.tolist(), breaks, step), rtol=1e-5)


@pytest.mark.parametrize(
    ("closed", "slope", "knobs"),
    [
        ("z + log(1 + exp(-z)) - log(2) + 1e-3 * z^2", "sigmoid(z)", {}),
        ("(z + 100)^2 - 10000", "2 * z + 200", {}),
        ("atan(a * z)", "1 / (1 + (a * z)^2)", {"a": 1.0}),
    ],
    ids=["wrong", "cancels in float32", "right at one knob only"],
)
def test_a_closed_form_must_agree_with_quadrature(closed, slope, knobs):
    tree = parse(closed, knobs)
    with pytest.raises(NoClosedForm, match="quadrature"):
        verify(Activation(definition_of(tree, knobs_of(tree, knobs, {})), knobs), parse(slope, knobs))


def test_sympy_is_ended_at_its_time_limit_and_never_loaded_here():
    with (
        asking_sympy(parse("exp(sin(z)) * atan(z^3)"), {}, 0.01) as answer,
        pytest.raises(NoClosedForm, match="within"),
    ):
        answer()
    imports = "import sys, actbench.cli.app; print({'jax', 'sympy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", imports], text=True) == "set()\n"


def test_pieces_are_joined_without_a_jump_and_cut_only_where_the_slope_changes():
    with asking_sympy(parse("2 * z if z < 1 else 3"), {}, 3) as answer:
        assert answer() == parse("z^2 if z <= 1 else 3 * z - 2")


def test_requirements():
    curve = Curve(resolve("leaky_relu(alpha=0.2)"))
    parts = anatomy(curve)
    kept, broken = Wishes(0.2, 1, 0.2, 1, monotonic=True), Wishes(0.21, 0.99, 0, 1.01, max_curvature=1e6)
    assert [[item.holds for item in assess(wishes, curve, parts)] for wishes in (kept, broken)] == [
        [True] * 5,
        [False] * 5,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("text", ["sqrt(1 + z) - 1 if z > 0 else a * log(cosh(z))", "integral(sigmoid(a * z^3))"])
def test_a_plugin_computes_what_its_formula_does(text, load):
    tree = parse(text, ["a"])
    load(plugin_source("mine", tree, Z, knobs_of(tree, {"a": 1.0}, {"a": (0, 2)})))
    np.testing.assert_allclose(value_and_slope("mine(a=0.5)"), value_and_slope(f'formula("{text}", a=0.5)'), rtol=1e-5)
    assert "integral" in text or check(resolve("mine")).passed


def test_a_design_may_hide_the_built_in_that_its_own_slope_calls(load):
    require_identifier("relu")
    load(plugin_source("relu", parse("integral(relu(z))"), parse("relu(z)"), {}))
    assert resolve("relu")(3.0) == pytest.approx(4.5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--slope", "a * z"), "--slope: column 1: unknown symbol 'a'"),
        (("--slope", "a * z", "--knob", "a"), "write NAME=VALUE"),
        (("--slope", "a * z", "--knob", "a=nan"), "a must be a number"),
        (("--slope", "a * z", "--knob", "a=2", "--range", "a=0,1"), "0 < a < 1"),
        (("--slope", "log(z)", "--time-limit", "0"), "no integral beyond z = 0"),
        (("--slope", "z", "--name", "formula"), "cannot name"),
        (("--slope", "z", "--write", __file__), "does not exist yet"),
    ],
)
def test_bad_input(arguments, cause):
    with pytest.raises(InputError, match=cause):
        invoke("design", *arguments)
