"""Studies made from given scores, with no training."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from actbench.analysis.state import StudyState, stage_runs
from actbench.config import Settings
from actbench.records import (
    Arm,
    Cost,
    Curves,
    DataSummary,
    Environment,
    Manifest,
    Probes,
    Profile,
    RunRecord,
    Scores,
    Shape,
    SiteProbe,
    Study,
    TestRecord,
    Trial,
    digest,
)
from actbench.store import StudyFolder

EXAMPLES = 1000
RATES = (1e-3, 1e-2, 1e-1)
STEPS = (20, 40, 60, 80, 100)
MODEL = "mlp(width=8, depth=2)"
CONSTANT = Scores(metrics={"accuracy": 0.1, "loss": math.log(10)}, n=EXAMPLES)
MACHINE = Environment(
    device="Test CPU", backend="cpu", dtype="float32", packing="solo", threads=1, versions={"jax": "1.0"}
)
BASE = (0.701, 0.695, 0.690, 0.708, 0.702)
CLOSE = (0.712, 0.698, 0.705, 0.721, 0.709)
STRONG = (0.812, 0.798, 0.805, 0.821, 0.809)


@dataclass(frozen=True)
class Fake:
    """An arm's accuracy on each reported seed, in both stages and on both splits. None is a diverged run."""

    activation: str
    scores: tuple
    baseline: bool = False
    model: str = MODEL
    ablation: str | None = None
    tuning: tuple = (0.68, 0.70, 0.69)
    """The accuracy at each of RATES."""
    shape: tuple = (0.6, 0.9, 1.0, 1.0, 1.0)
    """The share of its final score that a run has at each of STEPS."""
    step_seconds: float = 1e-3
    peak_bytes: int | None = 2**20
    arm: dict = field(default_factory=dict)


def scores_of(accuracy):
    return CONSTANT if accuracy is None else Scores(metrics={"accuracy": accuracy, "loss": 1 - accuracy}, n=EXAMPLES)


def make_study(*fakes, tested=False, tuned=True, earlier=None, rates=RATES, tuning_seeds=(0, 1), **settings):
    """`earlier` is a study of the same folder, whose ledger and test scores this one inherits.

    A rate that is not among RATES loses.
    """
    rates = rates if tuned else ()
    models = list(dict.fromkeys(fake.model for fake in fakes))
    settings = Settings(
        models=models,
        activations=list(dict.fromkeys(fake.activation for fake in fakes)),
        seeds=list(range(100, 100 + len(fakes[0].scores))),
        tune={"learning_rates": rates, "seeds": tuning_seeds},
        train={"steps": STEPS[-1], "learning_rate": 5e-3},
        ablations={fake.ablation: {"init": "he"} for fake in fakes if fake.ablation},
        **settings,
    )
    data = DataSummary(
        source=settings.data.source,
        task="classification",
        metrics=("accuracy", "loss"),
        n_train=3000,
        n_val=EXAMPLES,
        n_test=EXAMPLES,
        fingerprint="train",
        test_fingerprint="test",
        constant_val=CONSTANT,
    )
    arms = [_arm(fake, models.index(fake.model), rates) for fake in fakes]
    by_key = {arm.cost_key: fake for arm, fake in zip(arms, fakes, strict=True)}
    costs = {key: _cost(fake) for key, fake in by_key.items()}
    profile = Profile(environment=MACHINE, memory_method="the compiler's buffer sizes", costs=costs)
    study = Study(Manifest(settings=settings, data=data, arms=arms), {}, profile)
    for _ in ("tune", "tuned"):
        study.runs.update({run.id: _record(by_key[run.arm.cost_key], run) for run in stage_runs(study)})
    if earlier:
        study = replace(study, looks=earlier.looks, tests=earlier.tests, test_examples=earlier.test_examples)
    return look_at(study) if tested else study


def look_at(study):
    """Test scores equal the validation scores. All runs get the easiest examples right."""
    look = StudyState(study).current_look.model_copy(update={"constant": CONSTANT})
    runs = [study.runs[run] for arm in look.arms for run in arm.runs.values() if run in study.runs]
    tests = dict(study.tests)
    tests |= {("test", run.id): TestRecord(scores=run.val, diverged=run.status == "diverged") for run in runs}

    def examples(fingerprint, run_id):
        metrics = tests[fingerprint, run_id].scores.metrics
        correct = np.arange(EXAMPLES) < round(metrics["accuracy"] * EXAMPLES)
        return {"correct": correct, "loss": np.full(EXAMPLES, metrics["loss"])}

    return replace(study, looks=(*study.looks, look), tests=tests, test_examples=examples)


def save(study, path):
    folder = StudyFolder(path)
    folder.write_manifest(study.manifest, path.parent)
    for record in study.runs.values():
        folder.write_run(record)
    if study.profile:
        folder.write_profile(study.profile)
    for look in study.looks:
        folder.add_look(look)
    for key, test in study.tests.items():
        folder.write_test(*key, test, study.test_examples(*key))
    return path


def without(study, *run_ids):
    return replace(study, runs={key: run for key, run in study.runs.items() if key not in run_ids})


def edited(study, run_id, **fields):
    return replace(study, runs={**study.runs, run_id: study.runs[run_id].model_copy(update=fields)})


def with_data(study, **fields):
    data = study.manifest.data.model_copy(update=fields)
    return replace(study, manifest=study.manifest.model_copy(update={"data": data}))


def _cost(fake):
    seconds = fake.step_seconds
    return Cost(
        step_seconds=seconds,
        step_seconds_low=0.9 * seconds,
        step_seconds_high=1.1 * seconds,
        peak_bytes=fake.peak_bytes,
    )


def _arm(fake, model_index, rates):
    name = [fake.activation, fake.model, fake.ablation]
    z = np.linspace(-4, 4, 17)
    bend = 1 + int(digest(fake.activation), 16) % 100 / 30
    fields = {
        "ablation": fake.ablation,
        "model": fake.model,
        "activation": fake.activation,
        "model_index": model_index,
        "model_key": digest(fake.model),
        "activation_key": digest(fake.activation),
        "cost_key": digest(name),
        "baseline": fake.baseline,
        "width": 8,
        "params": 15210,
        "flops": 9_000_000,
        "mismatch": 0.0,
        "steps": STEPS[-1],
        "init": "matched",
        "swap": Trial(key=digest([name, "swap"]), learning_rate=5e-3),
        "trials": [Trial(key=digest([name, rate]), learning_rate=rate) for rate in rates],
        "shape": Shape(z=z, value=np.logaddexp(0, bend * z) / bend, slope=1 / (1 + np.exp(-bend * z))),
    }
    return Arm(**fields | fake.arm)


def _record(fake, run):
    rate = run.trial.learning_rate
    tuning = dict(zip(RATES, fake.tuning, strict=True))
    accuracy = tuning.get(rate, 0.5) if run.stage == "tune" else fake.scores[run.seed - 100]
    common = {
        "id": run.id,
        "seed": run.seed,
        "learning_rate": rate,
        "environment": MACHINE,
        "val": scores_of(accuracy),
        "initial_val": Scores(metrics={"accuracy": 0.1, "loss": 2.0}, n=EXAMPLES),
    }
    if accuracy is None:
        return RunRecord(status="diverged", diverged_step=7, **common)
    path = [share * accuracy for share in fake.shape]
    losses = [1 - value for value in path]
    knobs = {"layers/0/a": [0.1 + value / 10 for value in path]} if "learn" in fake.activation else {}
    sites = [
        SiteProbe(
            site=f"layers.{depth}",
            dead=0.1 * depth,
            saturated=0.2,
            sparse=0.5,
            mean=0,
            variance=accuracy**depth,
            second_moment=accuracy**depth,
            grad_norm=accuracy / depth,
        )
        for depth in (1, 2)
    ]
    return RunRecord(
        status="done",
        max_grad_norm=run.seed / 100,
        spikes=1,
        curves=Curves(step=STEPS, train_loss=losses, val={"accuracy": path, "loss": losses}, knobs=knobs),
        outputs_digest=digest([run.id]),
        probes=Probes(initial=sites, final=sites),
        **common,
    )
