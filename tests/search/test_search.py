import json
import os
import signal
import statistics
import time

import jax
import mpmath as mp
import numpy as np
import pytest

import actbench
from actbench import InputError
from actbench.activations.curve import Curve
from actbench.config import load_config
from actbench.config.settings import SearchSettings
from actbench.executors import cluster as driver
from actbench.executors import local as executor
from actbench.formulas.grammar import Grammar
from actbench.formulas.tree import to_text
from actbench.report.commands.summaries import search_text
from actbench.resolve import resolve
from actbench.search.confirm import confirming_config
from actbench.search.proposing import Proposal, Proposer, Screen
from actbench.search.searching import schedule, search
from actbench.store.search import SearchFolder
from actbench.study.progress import Progress
from actbench.study.sweep import resolve_candidates
from scripts.support.exact import exact
from tests.executors.conftest import Inline
from tests.small import SmallStudy, arrays, start

pytestmark = pytest.mark.usefixtures("quick_compilation")
TINY = (
    *("search.units=1", "search.unary=relu(z),tanh(z),z^2", "search.binary=z + y,z * y,z / y"),
    *("search.runs=21", "search.rungs=2", "search.seeds=7,8", "search.population=3", "search.brood=2"),
    *("search.finalists=2", "baselines=relu"),
)


def run_search(small, *overrides, out="search", on="local"):
    return search(load_config(small.config, (*TINY, *overrides)), SearchFolder(small.root / out), Progress(), on)


def outcome(found):
    return found.strands, found.finalists, found.cost.model_dump(exclude={"seconds"})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A small study, its search, and the programs that the search trained with."""
    small, programs = SmallStudy(tmp_path_factory.mktemp("search")), []
    with pytest.MonkeyPatch.context() as patch:
        train = executor.train
        patch.setattr(executor, "train", lambda pack, *rest: programs.append(pack.program) or train(pack, *rest))
        jax.config.update("jax_disable_most_optimizations", True)  # As in the tests that must match it bit for bit.
        try:
            return small, run_search(small), programs
        finally:
            jax.config.update("jax_disable_most_optimizations", False)


@pytest.mark.slow
def test_a_search_keeps_to_its_budget_and_its_seeds_with_one_program_a_rung(finished):
    small, found, programs = finished
    run_ids = SearchFolder(small.root / "search").rungs.run_ids()
    assert len(run_ids) == len(programs) == found.cost.runs <= 21
    assert {run_id.partition("-")[2] for run_id in run_ids} == {"7", "8"}
    assert sorted(program.workload.train.steps for program in set(programs)) == [14, 40]
    assert [(strand.runs, strand.steps) for strand in found.strands] == [(10, 6 * 14 + 4 * 40)] * 2


def test_the_best_are_promoted_and_every_proposal_is_accounted_for(finished):
    for strand in finished[1].strands:
        promoted, dropped = ([c.scores[0] for c in strand.candidates if len(c.scores) == n] for n in (2, 1))
        assert min(promoted) >= max(dropped)
        assert strand.proposed == len(strand.candidates) + sum(strand.removed.values())


def test_the_text_calls_its_scores_no_verdict(finished):
    text = search_text(finished[1], finished[0].root / "confirm.py", 80)
    assert "are no verdict" in " ".join(text.split())
    assert text.endswith("confirm --test")


def test_scrambled_test_labels_change_nothing(finished, small):
    small.write_data(y_test=np.random.default_rng(1).permutation(arrays()["y_test"]))
    assert outcome(run_search(small)) == outcome(finished[1])
    ours, theirs = (SearchFolder(study.root / "search").rungs for study in (small, finished[0]))
    assert ours.manifest() == theirs.manifest()
    assert ours.manifest().data.test_fingerprint is None
    assert {name: ours.run(name) for name in ours.run_ids()} == {name: theirs.run(name) for name in theirs.run_ids()}


@pytest.mark.slow
def test_the_confirming_study_runs_on_fresh_seeds_and_states_the_search(finished):
    small, found, _ = finished
    config = small.root / "search" / "confirm.py"
    results = actbench.run(config, small.root / "confirm", overrides=["tune.learning_rates="])
    report = json.loads(results.report("json"))
    assert [arm.get("name", "relu") for arm in report["arms"]] == ["relu", "evolution_1", "random_1"]
    assert {run["seed"] for run in report["runs"]} == {5, 6}
    assert report["searched"]["candidates"] == len({c.formula for strand in found.strands for c in strand.candidates})
    for name in ("text", "md", "html", "latex"):
        text = " ".join(results.report(name).split())
        assert f"tried {found.cost.candidates} candidates" in text
        assert f"cost of {found.cost.runs} training runs" in text
    with pytest.raises(InputError, match="fresh seeds"):
        load_config(config, ["seeds=5,7"])


def test_the_confirming_config_leaves_to_the_defaults_what_the_search_left_to_them(finished, small):
    small.config.write_text(small.config.read_text().replace("c.seeds = [5, 6]", ""))
    config = load_config(small.config, TINY)
    (small.root / "confirm.py").write_text(
        confirming_config(config, resolve_candidates(config.settings)[:1], finished[1], small.root)
    )
    confirming = load_config(small.root / "confirm.py")
    assert confirming.settings.seed_counts == (5, 10, 20, 40)
    assert {key for key in confirming.given if not key.startswith("searched.")} <= config.given


@pytest.mark.slow
def test_a_killed_search_continues_to_the_same_end(finished, small):
    folder = SearchFolder(small.root / "out")
    process = start(*small.command("search", *TINY), env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"})
    while process.poll() is None and len(folder.rungs.run_ids()) < 7:
        time.sleep(0.02)
    process.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    before = {file: file.stat().st_mtime_ns for file in folder.path.rglob("record.json")}
    assert outcome(run_search(small, out="out")) == outcome(finished[1])
    assert before == {file: file.stat().st_mtime_ns for file in before}


@pytest.mark.slow
def test_cluster_workers_plan_each_batch_from_the_folder_and_give_the_same_search(finished, small, monkeypatch):
    engine = Inline()
    monkeypatch.setattr(driver, "find_engine", lambda *_: engine)
    found = run_search(small, on="ray")
    assert outcome(found) == outcome(finished[1])
    assert sum(len(task.runs) for task in engine.tasks) == found.cost.runs


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("search.seeds=5", "overlap"),
        ("search.runs=5", "at least 6"),
        ("search.unary=z + w", "search.unary: column 5"),
        ("search.strategies=greedy", "search.strategies"),
        ("models=linear", "has no activation"),
    ],
)
def test_bad_input_writes_nothing(small, override, cause):
    with pytest.raises(InputError, match=cause):
        run_search(small, override)
    assert not (small.root / "search").exists()


def test_a_folder_that_holds_something_else_is_refused(small):
    with pytest.raises(InputError, match="not a search's folder"):
        run_search(small, out=".")


def test_the_schedule(small):
    rungs = schedule(load_config(small.config, ["search.runs=90", "train.steps=900"]).settings)
    assert [(rung.size, rung.steps, len(rung.seeds)) for rung in rungs] == [(27, 100, 1), (9, 300, 1), (3, 900, 3)]


def test_screening():
    screen = Screen(Grammar.of(1, ["relu(z)", "tanh(z)", "z^2"], ["z + y", "z * y", "z / y"]), [resolve("relu")])
    z, relu, tanh, square, add, times, divide = 0, 1, 2, 3, 1, 2, 3
    removed = [(z, z, add), (square, z, divide), (relu, z, 0), (tanh, z, divide), (tanh, square, divide)]
    assert [screen.judge(genes) for genes in removed] == ["affine", "affine", "baseline", "fault", "fault"]
    first = screen.judge((z, z, times))
    assert first == screen.judge((square, tanh, 0)) == Proposal((z, z, times), "z * z")
    assert screen.judge((relu, z, times)).formula == "relu(z) * z"


@pytest.mark.slow
def test_the_shared_function_is_each_candidates_formula():
    grammar, random = Grammar.of(2, SearchSettings().unary, SearchSettings().binary), np.random.default_rng(0)
    extra = {"relu": lambda u: max(u, 0), "log1p": mp.log1p}
    z, compared, divide = (
        [-1.3, -0.4, 0.6, 1.1],
        0,
        1 + SearchSettings().binary.index("z / y"),
    )  # mpmath refuses to divide by 0.
    for _ in range(200):
        genes = tuple(random.integers(grammar.choices).tolist())
        curve, function = Curve(grammar.activation(genes)), exact(to_text(grammar.tree(genes)), **extra)
        if np.isfinite(got := [curve.value(z), curve.slope(z)]).all() and divide not in genes[2::3]:
            expected = [[float(mp.diff(function, x, order)) for x in z] for order in (0, 1)]
            np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-12)
            compared += 1
    assert compared > 120


def climb(strategy, seed=0, choices=(10,) * 6, size=200):
    """On a landscape where each gene counts for its own value."""
    settings = SearchSettings(seed=seed, population=20, brood=10)
    proposer = Proposer(strategy, settings, choices, lambda genes: Proposal(genes, str(genes)))
    while proposer.next_batch(size - len(proposer.members), lambda function: -sum(function.genes)):
        pass
    return proposer


def test_evolution_climbs_where_random_search_does_not_and_both_follow_their_seed():
    evolved, drawn = (list(climb(strategy).members.values()) for strategy in ("evolution", "random"))
    assert statistics.mean(map(sum, drawn)) == pytest.approx(27, abs=1.5)
    assert statistics.mean(map(sum, evolved[-40:])) > 42
    assert evolved == list(climb("evolution").members.values()) != list(climb("evolution", 1).members.values())


def test_a_small_grammar_is_used_up_and_the_search_ends():
    proposer = climb("evolution", choices=(2, 3))
    assert (len(proposer.members), proposer.exhausted) == (6, True)
