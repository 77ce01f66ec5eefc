"""Random sequences of run, test, config change and file loss never confirm a decision under rules but its look's.

The oracle knows nothing of the ledger. It remembers which configs were tested, as the choices that made them.
"""

import random
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from actbench import api
from actbench.analysis.results import Analysis
from actbench.store import StudyFolder
from scripts.support.synthetic import BASE, CLOSE, RATES, STRONG, Fake, make_study
from tests.store.ledgers import as_released, keep_lines, write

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


def ledger_of(out):
    return (out / "looks.jsonl").read_bytes() if (out / "looks.jsonl").exists() else b""


def follow(seed, run, out, steps):
    """Check the report after each step, and count the standings that were seen."""
    rng, config, seen = random.Random(seed), frozenset(), Counter()
    # No file can tell of a look whose every trace is gone, so each sequence spares one of the three that record it.
    spared = rng.choice(["ledger", "manifest", "copies"])
    few_changes, tested, whole, has_gap = rng.sample(CHANGES, rng.choice([1, 1, 3])), [], True, False
    if rng.random() < 0.4:
        run(config, out, True)
        as_released(out)
        tested.append(config)
    for step in range(steps):
        if out.exists() and rng.random() < 0.3:
            before, whole = ledger_of(out), False
            for kind in (kind for kind in LOSSES if kind != spared and rng.random() < 0.7):
                rng.choice(LOSSES[kind])(out, rng)
            has_gap |= ledger_of(out) != before
            test = None
        else:
            config ^= {rng.choice(few_changes)} if rng.random() < 0.5 else set()
            run(config, out, test := rng.random() < 0.6)
            tested += [config] * test
        folder = StudyFolder(out)
        for decision in Analysis(folder.read()).decisions if test is not None or folder.exists() else ():
            ablation, standing = decision.cell.arm.ablation, decision.standing
            is_its_look = {question(each, ablation) for each in tested} == {question(config, ablation)}
            place = f"seed {seed}, step {step}: {sorted(config)} after {list(map(sorted, tested))}"
            if standing == "confirmatory":
                assert (is_its_look, has_gap) == (True, False), place
            elif whole and is_its_look:
                assert (standing, test) == ("provisional", False), place
            seen[standing] += 1
    return seen


@pytest.mark.parametrize("first", range(0, 80, 20))
@pytest.mark.slow
def test_with_given_scores(tmp_path, first):
    seen = sum((follow(seed, synthetic, tmp_path / str(seed), 7) for seed in range(first, first + 20)), Counter())
    assert min(seen[standing] for standing in ("confirmatory", "exploratory", "provisional")) >= 10


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compilation")
def test_with_training(small, monkeypatch):
    monkeypatch.setattr("actbench.report.leave_reports", lambda study, path: None)
    seen = sum((follow(seed, trained(small), small.root / str(seed), 7) for seed in range(100, 105)), Counter())
    assert len(seen) == 3
