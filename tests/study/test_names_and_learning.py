"""`name=` on any activation, and `learn=` with the names of knobs."""

import csv
import io
import json

import jax
import numpy as np
import pytest

import actbench
from actbench import InputError, api
from actbench.report.commands.plan import plan_json, plan_text
from actbench.resolve import resolve
from tests.activations.conftest import gates  # noqa: F401

pytestmark = pytest.mark.usefixtures("gates", "quick_compilation")
NAME = "=<b>R&D</b> $5%"
FORMULA = 'formula("a * z + tanh(b * z)", a=0.5, b=2, ranges={"b": (0, 4)}, learn=%s)'


@pytest.mark.parametrize(
    ("named", "plain", "name"),
    [
        ('swish(beta=2, name=" two ")', "swish(beta=2)", "two"),
        ("clamped(name=own)", "clamped", "own"),
        ('gated(mish, name="own")', "gated(mish)", "own"),
        ('gated(mish(name="own"))', "gated(mish)", "gated(own)"),
        ('formula("g * u", name="own")', 'formula("g * u")', "own"),
        ('gated(by_name(name="sin"), name="own")', 'gated(by_name, name="sin")', "own"),
    ],
)
def test_a_name_is_a_label_and_no_part_of_the_identity(named, plain, name):
    assert (resolve(named).name, resolve(named).identity) == (name, resolve(plain).identity)
    assert resolve(plain).name is None


def test_a_plugins_own_keyword_called_name_keeps_its_meaning():
    activation = resolve('by_name(name="sin")')
    assert (activation.name, activation.identity["options"]) == (None, {"name": "sin"})
    assert activation(np.float32(1)) == pytest.approx(np.sin(1))


def test_a_name_selects_a_baseline_and_tuned_knobs_and_changes_no_run_id(small):
    def plan(arm, name):
        return small.plan(
            f"activations=relu,{arm}", f"baselines={name}", f'tune.knobs={{"{name}": {{"beta": [1, 3]}}}}'
        )

    named, plain = plan('swish(name="own")', "own").manifest, plan("swish", "swish").manifest
    assert [(arm.name, arm.baseline) for arm in named.arms] == [("relu", False), ("own", True)]
    assert (named.arms[1].swap, named.arms[1].trials) == (plain.arms[1].swap, plain.arms[1].trials)
    outlook = api.outlook(small.config, small.out, ['activations=swish(name="own")'])
    assert "own*" in plan_text(outlook, 100)
    assert json.loads(plan_json(outlook))["arms"][0]["name"] == "own"


def test_a_formula_that_gated_names_keeps_its_released_label(small):
    plan = small.plan('activations=relu,gated(formula("z^2"), name="own")', "baselines=gated(own)")
    assert [(arm.name, arm.baseline) for arm in plan.manifest.arms] == [("relu", False), ("gated(own)", True)]


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        ('gelu,relu(name="gelu")', "is taken"),
        ('relu(name="a"),gated(tanh, name="a")', "is taken"),
        ('relu(name="a"),relu(name="b")', "duplicate"),
        ("relu(name=3)", "name must be one line"),
        ('gated(relu, name="")', "name must be one line"),
        ("smooth_leaky(learn=[a, tua])", "learn: unknown smooth_leaky knob 'tua'. Did you mean 'tau'"),
        ("smooth_leaky(learn=[1])", "the names of knobs"),
        (FORMULA % "c", "learn: unknown formula knob 'c'"),
        ("relu(learn=[a])", "no knobs to learn"),
        ("branching(learn=[b])", "cannot learn its knobs"),
        ("smooth_leaky(learn=[], per_channel=True)", "needs learn"),
    ],
)
def test_bad_names_and_knobs_are_refused(small, gates, arms, message):  # noqa: F811
    with pytest.raises(InputError, match=message):
        small.plan(f"plugins={gates}", f"activations={arms}")


@pytest.mark.parametrize(("template", "other"), [("smooth_leaky(learn=%s)", "tau"), (FORMULA, "b")])
def test_spellings_of_learn_share_an_identity_if_they_learn_the_same_knobs(template, other):
    groups = [["True", f"[a, {other}]", f"[{other}, a, a]"], ["a", "[a]", '["a"]'], [other], ["False", "[]"]]
    identities = [{json.dumps(resolve(template % learn).identity) for learn in group} for group in groups]
    assert [len(group) for group in identities] == [1] * 4
    assert len(set.union(*identities)) == 4


def test_a_fixed_knob_may_lie_where_a_learned_one_could_not_start():
    assert resolve("smooth_leaky(tau=1e-5, learn=a)").learned == ("a",)


@pytest.mark.slow
def test_an_integral_learns_one_knob_while_a_fixed_one_places_its_break():
    activation = resolve('formula("integral(a if z < c else 1)", a=0.25, c=1.5, learn=a)').with_knobs({"c": 2})
    value, slope = jax.value_and_grad(lambda a: activation(np.float32(3), a=a))(np.float32(0.5))
    assert (value, slope) == pytest.approx((0.5 * 2 + 1, 2))


def test_only_the_listed_knobs_are_parameters_and_the_name_stays_text_in_reports(small, gates):  # noqa: F811
    arm = f'branching(learn=[a], per_channel=True, name="{NAME}")'
    settings = "tune.learning_rates=", "seeds=5", "budget.match=none"
    study = small.run(f"plugins={gates}", f"activations={arm}", *settings).study
    (run,) = study.runs.values()
    assert study.manifest.arms[0].params == 2 * 7 * 24 + 2 * 25 * 24 + 25 * 3 + 2 * 24
    assert [path.rpartition("/")[2] for path in run.curves.knobs] == ["a", "a"]
    assert all(path[-1] != pytest.approx(1, abs=1e-4) for path in run.curves.knobs.values())
    report, page = actbench.load(small.out).report, (small.out / "report.html").read_text()
    assert "=&lt;b&gt;R&amp;D&lt;/b&gt; $5%" in page
    assert "<b>R&D" not in page
    assert r"R\&D$<$/b$>$ \$5\%" in report("latex")
    assert "R&D" not in report("latex")
    assert f"{NAME} is branching(" in report("text")
    assert [row["name"] for row in csv.DictReader(io.StringIO(report("csv")))] == [f"'{NAME}"]
