"""Random sequences of run, test, config change and file loss never confirm a decision under rules but its look's.

The oracle knows nothing of the ledger. It remembers which configs were tested, as the choices that made them.
"""

import contextlib
import random
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from actbench import InputError, api
from scripts.support.synthetic import BASE, CLOSE, RATES, STRONG, Fake, make_study
from tests.store.ledgers import as_released, keep_lines, report_of, write

RULES = {"margin": 0.01, "alpha": 0.1, "metric": "loss", "max_time_ratio": 3, "max_memory_ratio": 3}
"""A config is the set of changes that it makes to the first one."""
TOUCH_ALL = (*RULES, "losing rate", "tuning seeds", "more seeds", "another arm")
CHANGES = (*TOUCH_ALL, "ablation", "other order")


def cut(file):
    if file.exists():
        file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])


def lose_one(files, rng):
    for file in rng.sample(found := sorted(files), min(1, len(found))):
        file.unlink()


LOSSES = {
    "ledger": [
        lambda out, rng: (out / "looks.jsonl").unlink(missing_ok=True),
        lambda out, rng: keep_lines(out, rng.choice([slice(0), slice(-1), slice(1, None)])),
        lambda out, rng: cut(out / "looks.jsonl"),
    ],
    "manifest": [
        lambda out, rng: (out / "study.json").unlink(missing_ok=True),
        lambda out, rng: cut(out / "study.json"),
    ],
    "copies": [
        lambda out, rng: shutil.rmtree(out / "questions", ignore_errors=True),
        lambda out, rng: lose_one(out.glob("questions/*"), rng),
    ],
    "scores": [lambda out, rng: lose_one(out.glob("runs/*/test-*"), rng)],
}


def synthetic(config, out, test):
    fakes = [Fake("relu", BASE, baseline=True), Fake("strong", STRONG), Fake("near", CLOSE)]
    fakes = [replace(fake, scores=fake.scores[: 2 + ("more seeds" in config)]) for fake in fakes]
    fakes = fakes[: 2 + ("another arm" in config)][:: -1 if "other order" in config else 1]
    study = make_study(
        *fakes,
        *(replace(fake, ablation="he") for fake in fakes if "ablation" in config),
        rates=RATES if "losing rate" in config else RATES[:2],
        tuning_seeds=(0, 1) if "tuning seeds" in config else (0,),
        decision={key: value for key, value in RULES.items() if key in config},
    )
    write(study, out, test)


def trained(small):
    def run(config, out, test):
        names = ["relu", "tanh", "silu"][: 2 + ("another arm" in config)][:: -1 if "other order" in config else 1]
        overrides = [f"decision.{key}={value}" for key, value in RULES.items() if key in config]
        overrides += [f"activations={','.join(names)}", "baselines=relu"]
        others = {
            "losing rate": "tune.learning_rates=1e-9,3e-3,3e-2",
            "tuning seeds": "tune.seeds=0,1",
            "more seeds": "seeds=5,6,7",
            "ablation": "ablations={'he': {'init': 'he'}}",
        }
        by_command = test and "other order" in config
        small.run(*overrides, *(others[key] for key in others if key in config), test=test and not by_command, out=out)
        if by_command:
            api.look(out)

    return run


def question(config, ablation):
    """What a decision rests on, or None if this config does not make it."""
    return None if ablation and "ablation" not in config else config & set(TOUCH_ALL)


def follow(seed, run, out, steps):
    """Check the report after each step, and count the standings that were seen."""
    rng, config, seen = random.Random(seed), frozenset(), Counter()
    # No file can tell of a look whose every trace is gone, so each sequence spares one of the three that record it.
    spared = rng.choice(["ledger", "manifest", "copies"])
    losses = [loss for kind in LOSSES if kind != spared for loss in LOSSES[kind]]
    few_changes, tested, stored, whole = rng.sample(CHANGES, 3), [], config, True
    if rng.random() < 0.4:
        run(config, out, True)
        as_released(out)
        tested.append(config)
    for step in range(steps):
        action = rng.choice(["run", "test", "test", "change", "change", "lose"])
        if action == "lose":
            rng.choice(losses)(out, rng)
            whole = False
        else:
            config ^= {rng.choice(few_changes)} if action == "change" else set()
            run(stored := config, out, action == "test")
            tested += [config] * (action == "test")
        decisions = []
        with contextlib.suppress(*[InputError] * (action == "lose")):
            decisions = report_of(out)["decisions"]
        for decision in decisions:
            asked = {question(each, decision["ablation"]) for each in tested}
            is_its_look = asked == {question(stored, decision["ablation"])}
            place = f"seed {seed}, step {step}: {sorted(stored)} after {list(map(sorted, tested))}"
            if decision["standing"] == "confirmatory":
                assert is_its_look, place
            elif whole and is_its_look:
                assert (decision["standing"], action == "test") == ("provisional", False), place
            assert bool(decision["changes"]) == (decision["standing"] == "exploratory"), place
            seen[decision["standing"]] += 1
    return seen


@pytest.mark.parametrize("first", range(0, 60, 15))
def test_with_given_scores(tmp_path, first):
    seen = sum((follow(seed, synthetic, tmp_path / str(seed), 8) for seed in range(first, first + 15)), Counter())
    assert min(seen[standing] for standing in ("confirmatory", "exploratory", "provisional")) >= 10


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compilation")
def test_with_training(small, monkeypatch):
    monkeypatch.setattr("actbench.report.leave_reports", lambda study, path: None)
    seen = sum((follow(seed, trained(small), small.root / str(seed), 8) for seed in range(100, 105)), Counter())
    assert len(seen) == 3
