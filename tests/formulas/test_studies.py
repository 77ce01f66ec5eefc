import csv
import io
import json
from html.parser import HTMLParser

import pytest

import actbench
from scripts.support.synthetic import STRONG, Fake, make_study, save

pytestmark = pytest.mark.usefixtures("quick_compilation")
NAME = "=<b>R&D</b> $5%"
NAMED = f'formula("z if z > 0 else a * (e^z - 1)", a=0.5, learn=True, name="{NAME}")'


def test_a_formula_trains_like_the_builtin_and_respelling_it_trains_nothing(small):
    untuned = "tune.learning_rates="
    runs = small.run('activations=silu,formula("z/(1+exp(-z))")', untuned).study.runs
    by_seed = {(run.seed, run.outputs_digest) for run in runs.values()}
    assert (len(runs), len(by_seed)) == (4, 2)
    respelled = small.plan('activations=silu, formula("x / (1 + e ** -x)", name="mine")', untuned)
    assert {arm.swap.run_id(5) for arm in respelled.manifest.arms} < runs.keys()


def test_a_name_selects_a_baseline_and_tuned_knobs_which_share_one_program(small):
    arms = """activations=relu,gated(formula("z * tanh(a * z)", a=1, name="own"))"""
    plan = small.plan(arms, "baselines=gated(own)", 'tune.knobs={"gated(own)": {"a": [0.5, 2]}}')
    arm = plan.arms[1]
    assert (arm.record.name, arm.record.baseline, arm.record.width < 24) == ("gated(own)", True, True)
    assert len({trial.knobs["a"] for trial in arm.record.trials}) == 2
    assert len({trial.workload for trial in arm.trials.values()}) == 1


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_reports_typeset_the_formula_and_keep_its_name_as_text(small):
    planned = small.plan(f"activations=relu,{NAMED}").manifest.arms[1]
    named = Fake(planned.activation, STRONG, arm={"formula": planned.formula, "given_name": planned.given_name})
    save(make_study(Fake("relu", STRONG, baseline=True), named, tuned=False), small.out)
    report = actbench.load(small.out).report
    page = Tags(report("html"))
    assert {"math", "mtable", "msup"} <= set(page.tags)
    assert NAME in page.texts
    assert "R&D" not in page.texts
    assert r"\[ f(z) = \left\{\begin{array}{ll} z & z > 0 \\ a\,\left(e^{z} - 1\right)" in report("latex")
    assert r"R\&D$<$/b$>$ \$5\%" in report("latex")
    assert "```math\nf(z) = " in report("md")
    assert f"{NAME}: f(z) = z if z > 0 else a * (exp(z) - 1) (a = 0.5, learned)" in report("text")
    assert [row["name"] for row in csv.DictReader(io.StringIO(report("csv")))] == ["", f"'{NAME}"]
    assert json.loads(report("json"))["arms"][1]["activation"] == NAMED
