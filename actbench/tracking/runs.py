"""A study as the runs that a tracker shows. All of their text has passed a `Redactor`.

A run has `train/loss`, `val/METRIC` and `knobs/PATH` at each evaluation, `selected/val/METRIC` and `selected/step` for
the weights that a report uses, and `test/METRIC` once its look has ended. A run that goes back to a checkpoint keeps
the points that it had logged beyond it. A run named `findings` gets the findings and the config.
"""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from actbench.analysis.scores import Row, grouped
from actbench.analysis.state import StudyState
from actbench.records import Arm, Curves, digest
from actbench.report.export import slug, unique
from actbench.report.privacy import Redactor
from actbench.store import StudyFolder
from actbench.store.curves import CurveLog, TimedCurves

State = Literal["running", "stopped", "done", "diverged", "crashed"]
Setting = str | float | bool
_OF_THE_MACHINE = ("execution.", "cluster.", "track.")


@dataclasses.dataclass(frozen=True)
class TrackedRun:
    """One training run, or the findings of one config.

    Attributes:
        id: The run's ID in the study folder.
        name: What a tracker's list calls it.
        state: A run is `stopped` if it is unfinished and no command follows it any longer.
        labels: Its stages, activation, model, rung and ablation. They may change while the ID stays.
        paths: A relative path for each arm and stage that it serves.
        settings: What decides its result, by dotted names.
        began: The time of its first step. Times are in seconds since 1970.
        steps: The step of each evaluation.
        times: The time of each evaluation.
        series: Each curve's value at each evaluation.
        scores: The scores of the selected weights. Test scores are among them only after their look.
        findings: Each candidate's finding, in a few words.
        text: The findings in full, as Markdown.
    """

    id: str
    name: str
    state: State
    labels: Mapping[str, str]
    paths: Sequence[str]
    settings: Mapping[str, Setting]
    began: float
    steps: Sequence[int] = ()
    times: Sequence[float] = ()
    series: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    scores: Mapping[str, float] = dataclasses.field(default_factory=dict)
    findings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    text: str = ""

    @functools.cached_property
    def version(self) -> str:
        """A digest that changes whenever a tracker has something new to learn about the run."""
        return digest([self.name, self.state, self.labels, self.paths, self.steps[-1:], self.scores, self.text])

    @property
    def ended(self) -> float:
        return self.times[-1] if self.times else self.began

    def points(self) -> Iterator[tuple[int, float, dict[str, float]]]:
        """Yield the step, the time and the values of each evaluation."""
        for index, (step, time) in enumerate(zip(self.steps, self.times, strict=True)):
            yield step, time, {name: values[index] for name, values in self.series.items() if index < len(values)}


class TrackedStudy:
    """The public form of a study folder at one moment. `keep_names` is that of `Redactor`."""

    def __init__(self, folder: StudyFolder, keep_names: bool = False) -> None:
        self.redactor = Redactor(keep_names)
        self._folder, self._study = folder, self.redactor.study(folder.read())
        self._manifest, self._state = self._study.manifest, StudyState(self._study)
        keys = {run.trial.key for run in self._state.runs}
        self._specs = {key: self.redactor.inner(spec) for key, spec in folder.specs().items() if key in keys}
        taken: set[str] = set()
        self._paths = {
            id(arm): unique(f"{slug(arm.setting)}/{slug(arm.activation)}", taken) for arm in self._manifest.arms
        }

    def runs(self, unfinished: State) -> Iterator[TrackedRun]:
        """Yield each run of the latest config that has begun. Those in progress get the state `unfinished`."""
        begun = self._folder.run_ids()
        # The score table is the only source of test scores here, because it has none before their look.
        roles = zip((run.arm for run in self._state.runs), self._state.table.rows, strict=True)
        for run_id, own in grouped(roles, lambda role: role[1].id or "").items():
            if run_id in begun and (run := self._run(run_id, own, unfinished)):
                yield run

    def findings(self) -> TrackedRun:
        """Return the findings and the settings of the latest config, as a run without curves."""
        from actbench.report.document import Document
        from actbench.report.formats import markdown_opening

        document = Document(self._study)
        assert document.config is not None
        settings = {key: value for key, value in document.config.rows if not key.startswith(_OF_THE_MACHINE)}
        findings: dict[str, str] = {}
        for block in document.findings:
            model = f" in {block.title}" * (len(document.findings) > 1)
            findings |= {f"finding/{statement.name}{model}": statement.headline for statement in block.statements}
        return TrackedRun(
            id=f"findings-{digest(settings)}",
            name="findings",
            state="done",
            labels={"stage": "findings"},
            paths=["findings"],
            settings=settings,
            began=(self._folder.path / "study.json").stat().st_mtime,
            findings=findings,
            text=markdown_opening(document),
        )

    def _run(self, run_id: str, roles: Sequence[tuple[Arm, Row]], unfinished: State) -> TrackedRun | None:
        (arm, row), log = roles[0], CurveLog(self._folder, run_id)
        record, logged, trial = row.record, log.read(), row.trial
        assert trial is not None
        state: State
        if record and record.status != "crashed":
            state, curves = record.status, record.curves
        elif record or logged:
            state = "crashed" if record and not log.is_in_progress() else unfinished
            curves = self.redactor.inner(logged.curves) if logged else Curves()
        else:
            return None
        stage = "+".join(dict.fromkeys(each.stage for owner, each in roles if owner is arm))
        names = {"activation": arm.name, "model": arm.model, "rung": arm.rung, "ablation": arm.ablation}
        tuned = {"rate": trial.learning_rate, **trial.knobs, **trial.recipe, "seed": row.seed}
        details = [f"{key}={value:{'.3g' * isinstance(value, float)}}" for key, value in tuned.items()]
        leaf = f"rate-{trial.learning_rate:.3g}-{trial.key[:8]}-seed-{row.seed}"
        return TrackedRun(
            id=run_id,
            name=" ".join([arm.label if len(self._state.tunings) > 1 else arm.name, *details]),
            state=state,
            labels={"stage": stage, **{key: name for key, name in names.items() if name}},
            paths=[f"{self._paths[id(owner)]}/{each.stage}/{leaf}" for owner, each in roles],
            settings=self._settings(arm, row),
            began=logged.began if logged else log.record_time(),
            steps=curves.step,
            times=_times(curves.step, logged, log.record_time()),
            series={"train/loss": curves.train_loss} | _within("val/", curves.val) | _within("knobs/", curves.knobs),
            scores=_scores([each for _, each in roles]),
        )

    def _settings(self, arm: Arm, row: Row) -> dict[str, Setting]:
        assert row.trial is not None
        spec, data = self._specs.get(row.trial.key), self._manifest.data
        found = {
            "run_id": row.id,
            "seed": row.seed,
            "learning_rate": row.trial.learning_rate,
            **_within("knobs.", row.trial.knobs),
            **arm.model_dump(include={"baseline", "init", "width", "params", "flops", "steps"}),
            **_within("data.", {"source": data.source, "task": data.task}),
            **_within("model.", spec.model_arguments if spec else {}),
            **_within("train.", spec.train if spec else row.trial.recipe),
        }
        return {
            key: value if isinstance(value, Setting | int) else json.dumps(value)
            for key, value in found.items()
            if value is not None
        }


def _within(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in values.items()}


def _scores(rows: Sequence[Row]) -> dict[str, float]:
    """Return the scores of one run from its rows, of which only those of a reported stage have a test score."""
    val, record, test = rows[0].val, rows[0].record, next((row.test for row in rows if row.test), None)
    return {
        **({"selected/step": record.selected_step} if record and record.selected_step is not None else {}),
        **_within("selected/val/", val.metrics if val else {}),
        **_within("test/", test.metrics if test else {}),
    }


def _times(steps: Sequence[int], logged: TimedCurves | None, last: float) -> list[float]:
    """Return the time of each step. One that was not logged gets the next one's, or else `last` or the log's start."""
    known = dict(zip(logged.curves.step, logged.times, strict=True)) if logged else {}
    time, times = last or (logged.began if logged else 0), []
    for step in reversed(steps):
        times.append(time := known.get(step) or time)
    return times[::-1]
