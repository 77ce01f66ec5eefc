import json

import pytest

from actbench.activations import ACTIVATIONS
from actbench.lab import check, vet
from actbench.report.commands.lab import as_json
from actbench.resolve import resolve
from tests.activations.exact import FORMULAS, GATES, TWO_INPUTS, derivatives

pytestmark = pytest.mark.usefixtures("plugin", "quick_compilation")
CORNERS = {
    "rational": [(0.0, 0.652396, 0.584351)],  # a1 + a0 |b1| and a1 - a0 |b1|
    "relu": [(0, 0, 1)],
    "reglu": [(0, 0, 1)],
    "step": [(0, 0, 1)],
    "leaky_relu": [(0, 0.01, 1)],
    "prelu": [(0, 0.25, 1)],
    "selu": [(0, 1.758099, 1.050701)],
    "hard_swish": [(-3, 0, -0.5), (3, 1.5, 1)],
    "polyrelu": [(0, 0, 0.333333)],
    "drelu": [(0, 0, 1), (0, 0, 1)],
    "clamped_swiglu": [(-7, 0, 0.845796), (7, 0.845796, 0), (7, 2.000146, 0)],
    "kinked": [(-1.37, 0.2, 1), (0.613, 1, 0.5)],
    "close_corners": [(0.3, 0, 1), (0.3007, 1, 0.5)],
}
QUICK = ("step", "smooth_leaky", "reglu")


def findings(report, level):
    return [finding for finding in report.findings if finding.level == level]


def breaks(report):
    return sorted((found.z, found.left, found.right) for found in report.breaks)


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in ACTIVATIONS.builtin],
)
def test_every_built_in_passes_without_a_warning(name):
    report = check(resolve(name))
    assert findings(report, "fault") == findings(report, "warning") == []
    assert breaks(report) == CORNERS.get(name, [])
    assert ("Jacobian" in report.checks) == (name in (*GATES, *TWO_INPUTS, "softmax", "polynorm"))
    assert ACTIVATIONS[name].slope is not None
    assert all(max(a.value, a.slope) <= a.tolerance for a in report.accuracy)


@pytest.mark.parametrize("name", ["kinked", "close_corners"])
def test_corners_at_unusual_places_are_found_and_are_no_fault(name):
    report = check(resolve(name))
    assert report.passed
    assert breaks(report) == CORNERS[name]
    assert warnings_of(report, "curvature tails") == []


@pytest.mark.parametrize("name", ["rectified_sine", "exponential", "reverse_only", "centred"])
def test_sound_plugins_pass(name):
    assert findings(check(resolve(name)), "fault") == []


@pytest.mark.parametrize(
    ("name", "kind", "what", "cause"),
    [
        ("hand_elu", "finite", "derivative at z = 89 is nan in float32, where float64 gives 1", "unused branch"),
        ("half_gelu", "finite", "is nan in float16", "Compute in float32"),
        ("logarithm", "finite", "value at z = 0 is -inf", "outside its domain"),
        ("promoting", "dtype", "a bfloat16 input gives a float32 result", "np.log(2)"),
        ("hiding", "NaN", "the input NaN gives 0", "where()"),
        ("cancelling_kinks", "slope", "derivative at z = 1.7 is 0, but differences give 1", "Two kinks"),
        ("slightly_off", "slope", "is 1.001, but differences give 1", "custom derivative"),
        ("frozen_knob", "knob slopes", "the derivative in a", "stop_gradient"),
        ("naive_softmax", "finite", "not finite in float32", "overflows"),
        ("detached_mean", "Jacobian", "entry (0, 0) is 1, but differences give 0.75", "stop_gradient"),
        ("across_batch", "independent examples", "others in its batch", "axis=-1"),
    ],
)
@pytest.mark.slow
def test_a_fault_is_named_with_its_input_and_cause(name, kind, what, cause):
    report = check(resolve(name))
    fault = findings(report, "fault")[0]
    assert not report.passed
    assert fault.check == kind
    assert what in fault.what
    assert cause in fault.cause


def test_each_false_claim_is_a_fault():
    claims = {fault.what.partition("=")[0] for fault in findings(check(resolve("boastful")), "fault")}
    assert claims == {"odd", "monotonic", "bounds", "slope_bounds", "jumps", "the declared slope at z "}


@pytest.mark.parametrize(
    ("name", "what"),
    [
        ("threshold", "a jump at z = 1.234: the value is 0 on the left and 1.234 on the right"),
        ("single_inside", "a lost tail: the value at z = -5"),
        ("shifted_softplus", "cancellation: the value"),
        ("with_pole", "with alpha=0, the value at z = 0 is nan"),
    ],
)
def test_lesser_troubles_are_warnings(name, what):
    report = check(resolve(name))
    assert report.passed
    assert any(what in warning.what for warning in findings(report, "warning")), report.findings


def warnings_of(report, kind):
    return [warning.what for warning in findings(report, "warning") if warning.check == kind]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "usual_silu",
            [
                "the value at z = -inf is nan in float32, but its limit is 0",
                "the derivative at z = inf is nan in float32, but its limit is 1",
            ],
        ),
        ("zero_at_infinity", ["the value at z = inf is 0 in float32, but its limit is inf"]),
        ("usual_softmax", ["output 0 at z = [inf, -1, 0.5, 2] is nan in float32, but its limit is 1"]),
        ("late_ceiling", []),
        ("rectified_sine", []),
    ],
)
def test_a_missed_limit_at_infinity_is_a_warning(name, expected):
    report = check(resolve(name))
    assert report.passed
    assert warnings_of(report, "limits") == expected
    assert json.loads(as_json(report))["passed"]


def test_a_second_derivative_that_cancels_in_a_tail_is_a_warning_that_gives_the_true_one():
    report = check(resolve("quotient_mish"))
    (warning,) = [item for item in report.findings if item.what.startswith("a lost tail: the second derivative")]
    assert (report.passed, warning.level, warning.check) == (True, "warning", "curvature tails")
    assert float(warning.what.rpartition("not ")[2]) == pytest.approx(derivatives(FORMULAS["mish"], warning.z)[2], 1e-3)


def test_a_second_derivative_that_overflows_is_a_warning():
    report = check(resolve('formula("z * tanh(exp(z))")'))
    assert report.passed
    assert "is nan in float32, where float64 gives 0" in warnings_of(report, "curvature tails")[0]


def test_the_quick_check_warns_of_faults_only(small, plugin):
    assert vet(resolve("relu")) == vet(resolve("kinked")) == vet(resolve("shifted_softplus")) == []
    (warning,) = small.plan(f"plugins={plugin}", "activations=hand_elu").manifest.warnings
    assert warning.startswith("hand_elu: the derivative at z = 89 is nan in float32")
