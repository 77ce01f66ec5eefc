"""The tables of a report. Each shows some fields of the rows in `report.rows`, with a title and notes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any

from actbench.analysis.across import Pooled
from actbench.analysis.comparisons import twin_key
from actbench.analysis.ladder import Ladder
from actbench.analysis.paired import Estimate
from actbench.analysis.scores import Cell, ComparisonGroup, grouped
from actbench.analysis.speedups import HOLDS_RULE
from actbench.analysis.tuning import Dependence, dependence
from actbench.records import Cost, Environment
from actbench.report import findings, forecast, hidden, numbers, overall, sweeps, wording
from actbench.report.numbers import MISSING, figure
from actbench.report.rows import Row, Rows
from actbench.report.table import Column, Strong, Table, listing, tabulate

_DAGGER = "\N{DAGGER}"
_MOST_REVERSALS = 3
_LAUNCH_BOUND_SECONDS = 1e-4
"""On an H200, a small MLP's step takes 0.04 ms with any activation."""
_ACTIVATION = Column("activation", "_name")
_CANDIDATE, _BASELINE = Column("candidate", "_name"), Column("baseline", "_baseline")
_CHECKS = {
    "correction": "Holm",
    "margin": "under the margin",
    "examples": "test examples",
    "missing seeds": "missing seeds",
    "luck": "luck in tuning",
    "edge": "baseline on edge",
    "own edge": "candidate on edge",
}


class Tables:
    """Makes the tables of one report. A table that does not apply has no rows.

    Args:
        rows: The report's numbers.
        brief: Whether the tables are for a terminal, where they are narrower and have shorter notes.
    """

    def __init__(self, rows: Rows, brief: bool = False) -> None:
        self._rows, self._results, self._brief = rows, rows.results, brief
        self._holds, self._measure = rows.results.holds, wording.measure(rows.results)
        self._level = numbers.level(rows.results.alpha)
        self._holm = Column("Holm p", "p_holm", partial(numbers.p_value, alpha=rows.results.alpha))

    def scores(self, group: ComparisonGroup) -> Table:
        """Make the main table, with the stages side by side, and a row for each model that has no activation."""
        results, brief, stages = self._results, self._brief, self._results.stages(group)
        where = group.arm.group_key[:2]
        beside = [other for other in results.last_groups if other.arm.reference and other.arm.group_key[:2] == where]
        rows, notes = [], []
        for model in (group, *([] if group.arm.reference else beside)):
            by_stage = [stage.cells for stage in results.stages(model)]
            for row, *cells in zip(self._rows.arms(model), *by_stage, strict=True):
                name = row["model"] if row["reference"] else row["_name"]
                remarks = list(self._remarks(cells))
                notes += [f"{_DAGGER} {name}: {'; '.join(remarks)}."] * bool(remarks)
                rows.append(row | {"_name": name + "*" * row["baseline"] + _DAGGER * bool(remarks)})
                for stage, cell in zip(stages, cells, strict=True):
                    rows[-1] |= {stage.stage: self._score(stage, cell), f"{stage.stage} diverged": _diverged(cell)}
        has_stages, has_costs = "tuning" in self._holds, "costs" in self._holds
        is_planned = "training" in self._holds
        may_diverge = is_planned or any(cell.diverged for cell in group.cells)
        is_timed = has_costs or any(cell.cost for cell in group.cells)
        counted = [f"{stage.stage} diverged" for stage in (stages[-1:] if brief else stages)]
        columns = [
            _ACTIVATION,
            *(Column(stage.stage if has_stages else "score", stage.stage) for stage in stages),
            Column("rate", "learning_rate", numbers.setting, when=has_stages),
            Column("seeds", "seeds", when=not is_planned),
            *(Column(name if len(counted) > 1 else "diverged", name, when=may_diverge) for name in counted),
            Column("ms" if brief else "ms/step", "step_seconds", _milliseconds, when=is_timed),
            Column("MiB" if brief else "peak MiB", "peak_bytes", _mebibytes, when=has_costs),
            Column("params", "params", numbers.whole, when=is_planned),
        ]
        is_sequential, swap = len(group.stops) > 1, stages[0].cells[0].trial
        key = f"* Baseline. The mean over seeds ± its {'' if is_sequential else f'{self._level} '}interval"
        if swap and len(stages) > 1:
            key += f"; swap is at the rate {numbers.setting(swap.learning_rate)}"
            key += f", on {wording.seeds(stages[0].cells)}" * is_sequential
        key += "."
        if brief and is_timed:
            key += f" ms is the time of a step{', and MiB its peak memory' * has_costs}."
        if (lanes := max((cell.cost.timed_stack_size for cell in group.cells if cell.cost), default=1)) > 1:
            key += f" Costs are one run's share of a stack of {lanes}."
        if not brief and any(isinstance(row[stage.stage], Strong) for row in rows for stage in stages):
            key += " Bold marks a win."
        # Nothing but the user's word gives the direction of scores that were trained elsewhere.
        direction = f"scores, where {wording.better(group)} is better"
        title = f"{self._measure}, {wording.seeds(group.cells)}" if is_planned else direction
        title += " (incomplete)" * (not results.table.is_complete)
        return tabulate(wording.titled(group, title), rows, columns, [key, *notes])

    def _score(self, group: ComparisonGroup, cell: Cell) -> str:
        if not cell.rows:
            return "no setting" if cell.no_valid_setting else "pending"
        text = numbers.plus_minus(self._results.score(cell), "" if self._brief else " ")
        is_winner = any(found.cell is cell and found.finding == "wins" for found in self._results.decisions_of(group))
        return Strong(text) if is_winner else text

    def _remarks(self, stages: Sequence[Cell]) -> Iterator[str]:
        """Yield the footnotes of one arm in the main table."""
        last, split = stages[-1], self._results.split
        if (plan := last.plan) is None:
            return
        yield from (note.rstrip(".") for note in plan.notes)
        if plan.fault:
            yield "a fault of an earlier version affects these scores"
        if plan.reference:
            yield "a reference row, with no activation and no verdict"
        if last.no_valid_setting:
            yield "no valid setting, because every trial diverged"
        if last.trial and (last.trial.knobs or last.trial.recipe):
            knobs = [f"{name}={numbers.setting(value)}" for name, value in last.trial.knobs.items()]
            yield "tuned to " + ", ".join(filter(None, [*knobs, wording.recipe(last.trial.recipe)]))
        if plan.timing == "measured":
            yield numbers.count(plan.steps, "step")
        for cell in stages:
            if cell.diverged and self._brief and cell is not last:
                yield f"{_diverged(cell)} diverged in the swap stage"
            if 0 < len(cell.scores[split]) < len(cell.seeds):
                yield f"{cell.stage} has {len(cell.scores[split])} of {len(cell.seeds)} seeds"
        if stops := [run.stopped_step for run in stages[-1].runs.values() if run.stopped_step]:
            yield f"{len(stops)} of {len(stages[-1].rows)} runs stopped early, after {numbers.span(stops, 'step')}"
        if any(cell.diverged for cell in stages):
            yield "diverged runs count with a constant predictor's score"

    def units(self, group: ComparisonGroup) -> Table:
        """Show a language model's scores in all their units, if the bytes of its text are known."""
        split, is_known = self._results.split, "bits_per_byte" in self._results.table.metrics
        rows = [row | (row[split] or {}) for row in self._rows.arms(group) if is_known and row["seeds"]]
        columns = [
            Column(numbers.metric_name(name), methodcaller("get", name), numbers.plus_minus)
            for name in ("loss", "bits_per_byte", "perplexity")
        ]
        note = (
            f"Of the {group.stage} stage. The loss is in nats per token. Only bits per byte can be compared with the "
            "scores of a model that has another tokenizer."
        )
        title = wording.titled(group, f"{wording.SPLITS[split]} scores per token and per byte")
        return tabulate(title, rows, [_ACTIVATION, *columns], [note])

    def comparisons(self, group: ComparisonGroup) -> Table:
        results, has_stages = self._results, "tuning" in self._holds
        found = [comparison for stage in results.stages(group)[::-1] for comparison in results.compared(stage)]
        rows = [row for each in found for row in self._rows.comparisons(each)]
        is_unpaired, is_tuned = any(each.test.unpaired for each in found), has_stages and group.stage == "tuned"
        columns = [
            _CANDIDATE,
            _BASELINE,
            Column("stage", "stage", when=has_stages),
            Column("result", _result),
            Column("seeds", "pairs", when=len({row["pairs"] for row in rows}) > 1 and not is_unpaired),
            Column("improvement", "_difference", numbers.centre),
            Column("over seeds", "_difference", numbers.bounds),
            Column("and examples", "_joint", numbers.bounds, when=any(each.needs_examples for each in found)),
            Column("and tuning", _with_tuning, numbers.bounds, when=is_tuned),
            self._holm,
        ]
        levels = listing(dict.fromkeys(numbers.level(row["level"]) for row in rows), "or")
        families = {row["stage"]: row["family"] for row in rows}
        has_other_looks = results.split == "test" and results.study is not None and len(results.study.looks) > 1
        note = (
            f"A positive improvement means {wording.positive(results)} than the baseline's. "
            + f"The intervals are {levels}, "
            + ("Welch's where arms share no seeds" if is_unpaired else "paired")
            + ", and not adjusted; p is adjusted over "
            + listing(numbers.count(size, f"{stage} " * has_stages + "comparison") for stage, size in families.items())
            + ", those of other looks included" * has_other_looks
            + ", and for the counts at which a candidate may stop" * any(each.test.level for each in found)
            + "."
            + " The last interval also allows for luck in tuning, and leaves out 0 in a win or a loss." * is_tuned
        )
        results_note = (
            "A result has faced every check. In brackets is what kept it from the one that its interval over seeds "
            f"suggests. A win needs {f'a {group.stage} result of ' * has_stages}better against every baseline. A loss, "
            "a tie or no better needs one baseline only. Divergence and any limit on cost can overrule a result."
        )
        title = wording.titled(group, f"differences in {self._measure}")
        return tabulate(title, rows, columns, [note, results_note], 3 + has_stages)

    def recipes(self, group: ComparisonGroup) -> Table:
        """Show whether the ranking depends on the recipe, if tuning tried several."""
        found, study = dependence(self._results.study, group), self._results.study
        title = wording.titled(group, f"validation {numbers.metric_name(self._results.metric.name)} by recipe")
        if found is None or study is None or len(group.cells) < 2:
            return Table(title, [], [])
        rows = []
        for cell in group.cells:
            entries = [(list(under.best).index(cell) + 1, under.best[cell]) for under in found.recipes]
            texts = [(rank, f"{figure(best.score, 4)} ({rank})") for rank, best in entries]
            rows.append([cell.arm.name, *(Strong(text) if rank == 1 else text for rank, text in texts)])
        key = "; ".join(f"{number}: {wording.recipe(under.recipe)}" for number, under in enumerate(found.recipes, 1))
        is_sampled = study.manifest.settings.tune.trials
        method = "Each recipe had one learning rate" if is_sampled else "Each entry is at its best rate"
        notes = [] if group.is_faulty else [_conclusion(found)]
        notes.append(f"Recipe {key}. {method}, as a mean over the tuning seeds, with its rank.")
        return Table(title, ["activation", *(f"recipe {n}" for n in range(1, len(found.recipes) + 1))], rows, notes)

    def settings(self, group: ComparisonGroup) -> Table:
        return sweeps.table(group)

    def reaching(self, group: ComparisonGroup) -> Table:
        """Show how soon each arm reached the first baseline's score."""
        columns = [
            _ACTIVATION,
            Column("reached", "_reach", lambda found: f"{found.reached} of {found.seeds}"),
            Column("steps", "_reach", lambda found: "never" if found.steps is None else f"{found.steps:,}"),
            Column("time", "seconds_to_baseline", numbers.seconds),
        ]
        note = (
            f"The first evaluation at which a {group.stage} run matched the baseline's selected run on the same seed: "
            "the median over seeds, and never if half did not. Time is steps times the measured step time."
        )
        name = group.baselines[0].arm.name if group.baselines else "the baseline"
        title = wording.titled(group, f"reaching {name}'s validation {numbers.metric_name(self._results.metric.name)}")
        return tabulate(title, [row for row in self._rows.arms(group) if row["_reach"]], columns, [note])

    def stability(self, group: ComparisonGroup) -> Table:
        by_arm = zip(*map(self._planned, self._results.stages(group)), strict=True)
        columns = [
            _ACTIVATION,
            Column("stage", "stage"),
            Column("diverged", "_cell", _diverged),
            Column("collapsed", "collapsed"),
            Column("spikes", lambda row: row["spikes"] if row["seeds"] else None),
            Column("max grad norm", "max_grad_norm", figure),
            Column("SD", "spread", partial(figure, digits=2)),
            Column("dead", "dead", numbers.share),
            Column("rate sensitivity", "rate_sensitivity", partial(figure, digits=2)),
            Column("best loss", "best_loss", figure),
        ]
        note = (
            "A collapsed run stayed finite and did no better than a constant predictor. The gradient norm is before "
            f"clipping, and SD is the standard deviation of {self._measure} over seeds. Rate sensitivity is the mean "
            "over trials of min(validation loss, initial loss), minus the best loss."
        )
        rows = [row for stages in by_arm for row in stages]
        return tabulate(wording.titled(group, "stability"), rows, columns, [note], labels=2)

    def _planned(self, group: ComparisonGroup) -> list[Row]:
        """Return the arms' rows if they were trained here, and none otherwise."""
        return self._rows.arms(group) if "training" in self._holds else []

    def hidden(self, group: ComparisonGroup) -> Table:
        return hidden.by_arm(self._rows, group, self._brief)

    def sites(self, group: ComparisonGroup) -> Table:
        return hidden.by_site(self._rows, group)

    def loads(self, group: ComparisonGroup) -> Table:
        return hidden.loads(self._rows, group)

    def costs(self, group: ComparisonGroup) -> Table:
        profile = self._results.study.profile if self._results.study else None
        measured = [cell.cost for cell in group.cells if cell.cost]
        has_rates = any(cost.examples_per_second for cost in measured)
        unit = "tokens" if wording.is_language(self._results) else "examples"
        columns = [
            _ACTIVATION,
            Column("ms/step", lambda row: row["_cell"].cost, _quartiles),
            Column("time ratio", "_time", numbers.ratio),
            Column("peak memory", "peak_bytes", numbers.size),
            Column("memory ratio", "memory_ratio", figure),
            Column("compilation", "compile_seconds", numbers.seconds),
            Column("inference", "inference_seconds", numbers.seconds),
            Column(f"{unit}/s", lambda r: r["tokens_per_second"] or r["examples_per_second"], numbers.rate, has_rates),
            Column("of matrix rate", "matrix_rate_share", numbers.share, has_rates),
        ]
        note = "Costs have not been measured: run `actbench profile`."
        if profile:
            note = _timing(measured, profile.environment)
            for first in group.baselines[:1]:
                note += f" Ratios are to {first.arm.name}, that of time with its interval where the profile gives one."
            note += f" Peak memory: {profile.memory_method.rstrip('.')}."
        return tabulate(wording.titled(group, "cost"), self._planned(group), columns, [note])

    def estimated_costs(self, group: ComparisonGroup) -> Table:
        """Show each arm's estimated cost on other cards beside its measured one, if the folder has a forecast."""
        study = self._results.study
        if not (study and study.forecast):
            return Table("", [], [])
        rows, measured = [], study.profile
        for row in self._planned(group):
            for estimate in forecast.forecast_rows(study.manifest, study.forecast, [row["_cell"].plan]):
                rows.append(
                    estimate | {"_name": row["_name"], "seconds": row["step_seconds"], "ratio": row["time_ratio"]}
                )
        columns = [
            _ACTIVATION,
            Column("measured step", "seconds", forecast.step_time, measured),
            Column("ratio", "ratio", "{:.2f}".format, measured),
            Column("estimated step", "step_seconds", forecast.step_time),
            Column("ratio", "time_ratio", "{:.2f}".format),
            Column("memory per card", "memory_bytes", numbers.size),
            Column("fits", "fits", lambda fits: "yes" if fits else "NO", not all(row["fits"] for row in rows)),
        ]
        notes = [f"The measured steps are those of the {measured.environment.device}."] if measured else []
        notes += [f"Ratios are to {first.arm.name}." for first in group.baselines[:1]]
        notes += [*forecast.packings(rows), "Estimates decide nothing." if self._brief else forecast.METHOD]
        title = wording.titled(group, f"estimated cost on {forecast.machine(study.forecast)}")
        return tabulate(title, rows, columns, [" ".join(notes)])

    def budgets(self, group: ComparisonGroup) -> Table:
        has_experts = any(cell.plan and cell.plan.active_params for cell in group.cells)
        columns = [
            _ACTIVATION,
            Column("width", "width"),
            Column("parameters", "_cell", lambda cell: numbers.excess(cell.plan.params, cell.plan.params_mismatch)),
            Column(
                "active", "_cell", lambda cell: numbers.whole(cell.plan.active_params or cell.plan.params), has_experts
            ),
            Column("FLOPs/step", "_cell", lambda cell: numbers.excess(cell.plan.flops, cell.plan.flops_mismatch)),
            Column("matched part", "mismatch", "{:+.1%}".format),
            Column("steps", "steps", numbers.whole),
            Column("init", "init"),
        ]
        note = "Percentages are the excess over the model as written, with a plain pointwise activation."
        return tabulate(wording.titled(group, "budget"), self._planned(group), columns, [note])

    def effects(self, group: ComparisonGroup) -> Table:
        """Show what an ablation does to each arm."""
        results, name = self._results, group.arm.ablation or ""
        found = [each for each in results.effects if each.split == results.split and each.candidate in group.cells]
        columns = [
            _ACTIVATION,
            Column("as written", "_comparison", lambda each: numbers.plus_minus(results.score(each.baseline))),
            Column("ablated", "_comparison", lambda each: numbers.plus_minus(results.score(each.candidate))),
            Column("improvement", "_difference", numbers.with_bounds),
            self._holm,
            Column("verdict", "verdict"),
        ]
        overrides = results.study.manifest.settings.ablations.get(name, {}) if results.study else {}
        changes = listing(f"{key} = {value}" for key, value in overrides.items()) or "nothing"
        note = (
            f"{name} sets {changes}. A positive improvement means {wording.positive(results)} with it."
            " Runs are paired by seed, and the verdict is that of the test over seeds."
        )
        title = wording.titled(group, f"effect on {group.stage} {self._measure}")
        return tabulate(title, [row for each in found for row in self._rows.effects(each)], columns, [note])

    def survivals(self, group: ComparisonGroup) -> Table:
        """Show whether each verdict still holds under an ablation."""
        results = self._results
        own = [found for found in results.survivals if found.ablated.candidate in group.cells]
        rows = [row for found in own for row in self._rows.survivals(found) if row["split"] == results.split]
        columns = [
            _CANDIDATE,
            _BASELINE,
            Column("as written", "verdict_as_written"),
            Column("ablated", "verdict"),
            Column("survives", "survives", lambda survives: "yes" if survives else "no"),
        ]
        written = {twin_key(found.cell): found for found in results.decisions if found.cell.arm.ablation is None}
        notes = [
            f"{found.cell.arm.name}: {before.finding} as written, {found.finding} under {group.arm.ablation}"
            + ("." if found.standing == "confirmatory" else f" ({found.standing}).")
            for found in results.decisions_of(group)
            if (before := written.get(twin_key(found.cell)))
        ]
        notes += ["A verdict is the test over seeds alone, and a finding has faced every check."] * bool(notes)
        if notes and group.changes:
            notes.append(f"Since a look at the test set, {'; '.join(group.changes)}.")
        return tabulate(wording.titled(group, "do the verdicts survive?"), rows, columns, notes, labels=2)

    def speedups(self, ladder: Ladder) -> Table:
        rows, marks = list(self._rows.speedups(ladder)), dict[str, int]()
        for row in rows:
            said = [row["reason"], "extrapolated beyond the baseline's rungs" * row["extrapolated"], row["note"]]
            own = sorted(marks.setdefault(text, len(marks) + 1) for text in said if text)
            row["_marked"] = numbers.factor(row["compute"]) + "".join(f" [{mark}]" for mark in own)
        columns = [Column("rung", "rung"), Column("compute", "_marked"), Column("time", "time", numbers.factor)]
        notes = [
            "A speed-up is what the baseline needs to reach the candidate's score, over what the candidate used. The "
            f"intervals cover the seeds and the baseline's curve at {self._level}, and are not adjusted.",
            *(f"[{mark}]: {text}." for text, mark in marks.items()),
        ]
        title = f"{ladder.title}: speed-ups in {self._measure}"
        return tabulate(title, rows, [_CANDIDATE, _BASELINE, *columns], notes, labels=3)

    def trends(self, ladder: Ladder) -> Table:
        rows = list(self._rows.trends(ladder))
        causes = grouped((row for row in rows if row["reason"]), itemgetter("reason"))
        columns = [Column("per tenfold", "_per_tenfold", numbers.factor), self._holm, Column("trend", "trend")]
        notes = [
            "The factor by which the compute speed-up changes with each tenfold of compute, within the rungs that "
            f"were trained. p is adjusted over {numbers.count(len(rows), 'trend')}. {HOLDS_RULE}",
            *(f"{listing(map('{_name} over {_baseline}'.format_map, own))}: {cause}." for cause, own in causes.items()),
        ]
        return tabulate(f"{ladder.title}: trends", rows, [_CANDIDATE, _BASELINE, *columns], notes, labels=2)

    def findings_by_rung(self, ladder: Ladder) -> Table:
        """Show each rung's findings. Beside a speed-up, one would seem to be against that row's baseline alone."""
        rungs = [group.arm.rung or "" for group in ladder.groups]
        found = {(each.cell.arm.name, each.cell.arm.rung): findings.headline(each) for each in ladder.decisions}
        rows = [[name, *(found.get((name, rung), MISSING) for rung in rungs)] for name in ladder.candidates]
        note = "A finding is against all baselines, and is corrected within its rung."
        return Table(f"{ladder.title}: findings by rung", ["candidate", *rungs], rows, [note])

    def scores_by_rung(self, ladder: Ladder) -> Table:
        """Show every rung's scores side by side. A terminal has this in place of a table for each rung."""
        rungs, cells = [group.arm for group in ladder.groups], [c for group in ladder.groups for c in group.cells]
        entries = {
            (cell.arm.name, cell.arm.rung): numbers.plus_minus(self._results.score(cell), "")
            + _DAGGER * bool(cell.diverged)
            for cell in cells
        }
        rows = [
            [name + "*" * is_baseline, *(entries.get((name, each.rung), MISSING) for each in rungs)]
            for name, is_baseline in {cell.arm.name: cell.arm.baseline for cell in cells}.items()
        ]
        rows.append(["FLOPs", *(numbers.flops(each.total_flops) for each in rungs)])
        if "training" in self._holds:
            rows.append(["params", *(numbers.amount(each.params or 0) for each in rungs)])
        rows.append(["seeds", *(wording.seeds(group.cells).rpartition(" ")[0] for group in ladder.groups)])
        notes = ["* Baseline. The mean over seeds ± its interval."]
        notes += [f"{_DAGGER} Some runs diverged."] * any(cell.diverged for cell in cells)
        header = ["activation", *(each.rung or "" for each in rungs)]
        return Table(f"{ladder.title}: {self._measure} by rung", header, rows, notes)

    def fits(self, ladder: Ladder) -> Table:
        rows = list(self._rows.fits(ladder))
        columns = [
            Column("baseline", "_name"),
            Column("rungs", lambda row: len(row["rungs"])),
            Column("exponent", "exponent", figure),
            Column("floor", "floor", figure),
            Column("R squared", "r_squared", partial(figure, digits=4)),
            Column("misfit", "misfit", numbers.share),
            Column("left out", lambda r: f"{r['left_out_holding_one']} of {r['left_out']}" if r["left_out"] else None),
        ]
        notes = [
            f"{ladder.scaling.transform.statement} It is a power law with a floor, which few rungs fix only loosely. "
            "Misfit is the rungs' scatter about it, as a share of the step between two, and widens the intervals. The "
            "last column leaves each rung out of the fit in turn, treats it as a candidate, and counts intervals that "
            "hold 1.",
            *(f"{row['_name']}: {row['reason']}." for row in rows if row["reason"]),
        ]
        return tabulate(f"{ladder.title}: the baselines' curves", rows, columns, notes)

    def main(self, found: Pooled) -> Table:
        return overall.table(found)

    def standings(self, found: Pooled) -> Table:
        return overall.standings(found)


def _diverged(cell: Cell) -> str:
    return f"{cell.diverged} of {len(cell.rows)}" if cell.rows else MISSING


def _milliseconds(seconds: float) -> str:
    return figure(seconds * 1e3)


def _mebibytes(size: int) -> str:
    return figure(size / 2**20 or None)


def _quartiles(cost: Cost) -> str:
    if not (seconds := list(filter(None, (cost.step_seconds, cost.step_seconds_low, cost.step_seconds_high)))):
        return "n/a"
    median, low, high = map(_milliseconds, seconds)
    return f"{median} ({low}–{high})"


def _with_tuning(row: Mapping[str, Any]) -> Estimate | None:
    return row["_widened"] if row["stage"] == "tuned" else None


def _result(row: Mapping[str, Any]) -> str:
    result, check = row["result"], row["stopped_by"]
    if row["pairs"] < row["_comparison"].planned_pairs:
        return f"pending ({numbers.count(row['pairs'], 'pair')} so far)"
    return f"{result} ({_CHECKS[check]})" if check else Strong(result) if result == "better" else result


def _conclusion(found: Dependence) -> str:
    if found.is_order_fixed:
        return "The ranking is the same under every recipe."
    if not found.reversals:
        return "The ranking changes with the recipe, but by no more than the margin or the noise of the tuning seeds."
    shown = [
        f"{each.leader.arm.name} beats {each.other.arm.name} under recipe {found.recipes.index(each.ahead) + 1} and "
        f"trails it under recipe {found.recipes.index(each.behind) + 1}"
        for each in found.reversals[:_MOST_REVERSALS]
    ]
    more = len(found.reversals) - len(shown)
    return f"The ranking depends on the recipe: {'; '.join(shown)}" + (f"; and {more} more." if more else ".")


def _timing(costs: Sequence[Cost], environment: Environment) -> str:
    """Say how these arms, which were all stacked alike, were timed."""
    lanes, devices = (costs[0].timed_stack_size, costs[0].timed_devices) if costs else (1, 1)
    where = environment.device if devices == 1 else f"{devices} × {environment.device}"
    what = f"One run alone on {where}"
    if lanes > 1:
        what = f"One run's share of a stack of {lanes} on {where}, as the runs were trained"
    text = f"{what}: the median over interleaved rounds, with its quartiles."
    steps = filter(None, (cost.step_seconds for cost in costs))
    if environment.backend != "cpu" and any(step * lanes < _LAUNCH_BOUND_SECONDS for step in steps):
        text += " A step this short mostly measures kernel launches, and says little about an activation."
    return text
