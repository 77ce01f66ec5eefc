"""Every number of a report, as rows of typed fields at full precision.

JSON, CSV and the DataFrames give the rows as they are, and the tables of the other formats show some of their fields.
A field whose name starts with an underscore serves those tables only. A field is None if it is unknown, as are all
fields for whose evidence the score table has no column.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from operator import attrgetter
from typing import Any

from actbench.analysis import hidden
from actbench.analysis.checks import outcome, widened
from actbench.analysis.comparisons import Comparison, Survival
from actbench.analysis.curves import reach, stability
from actbench.analysis.decisions import memory_ratio, time_ratio
from actbench.analysis.ladder import Ladder
from actbench.analysis.luck import luck
from actbench.analysis.paired import Estimate
from actbench.analysis.results import Analysis
from actbench.analysis.scores import (
    Cell,
    ComparisonGroup,
    Evidence,
    RunTimes,
    ScoredArm,
    Selection,
    SplitName,
    bracketed,
)
from actbench.analysis.scores import Row as RunRow
from actbench.analysis.tuning import dependence, expected_best, sensitivity
from actbench.records import Cost, Scores
from actbench.report import findings, sentences, sweeps, wording

Row = dict[str, Any]
_RUN_FIELDS = (
    *("initial_loss", "final_loss", "selected_step", "stopped_step", "diverged_step"),
    *("max_grad_norm", "spikes", "error"),
)
_SIZE_FIELDS = ("width", "params", "flops", "mismatch", "steps", "init", "notes")
_COST_FIELDS = tuple(name for name in Cost.model_fields if name not in ("step_seconds", "rounds"))
_TEST_FIELDS = ("difference", "low", "high", "p", "p_holm", "p_equivalent_holm", "verdict", "pairs", "family")
_SUBJECTS = {
    **dict.fromkeys(("runs", "curves"), "table.rows"),
    **dict.fromkeys(("arms", "sites", "thresholds", "peaks", "loads"), "groups"),
    **dict.fromkeys(("scores", "decisions", "recipes", "settings"), "last_groups"),
    **dict.fromkeys(("speedups", "trends", "fits"), "ladders"),
    **{kind: kind for kind in ("comparisons", "effects", "survivals")},
}
"""For each kind of rows, the attribute of `Analysis` that holds its subjects."""


class Rows:
    """Makes the rows of one analysis. Each method gives those of one subject, such as a run, a group or a ladder.

    Each method's docstring describes its fields, apart from these, which most kinds of rows have.

    Fields:
        model, activation: The arm, as the config spells it.
        name: The activation's label, if that differs from its spelling.
        ablation, rung: The name of the ablation and of the ladder's rung, or null.
        stage: `swap` for the untuned runs, `tune` for the trials, and `tuned` for the runs at the best trial's setting.
        split: `val` or `test`.
    """

    def __init__(self, results: Analysis) -> None:
        self.results = results
        self._arms: dict[ComparisonGroup, list[Row]] = {}

    def all(self, kind: str) -> list[Row]:
        """Return the public fields of all rows of one kind, which is the name of the method that makes them."""
        make, subjects = getattr(self, kind), attrgetter(_SUBJECTS[kind])(self.results)
        return [public(row) for subject in subjects for row in make(subject)]

    def runs(self, run: RunRow) -> Iterator[Row]:
        """Yield one row for each run and stage.

        Fields:
            id, seed: The run's ID and seed. A run that serves two stages is listed under each.
            learning_rate, knobs, recipe: The run's peak rate, its tuned knobs, and its values from `tune.recipe`.
            status, error: `done`, `diverged`, `crashed` or `pending`, and a crash's message.
            val, test: The selected weights' score in each metric, and the number `n` of scored examples.
            initial_loss, final_loss: The training loss before the first step and after the last.
            selected_step, diverged_step: The step of the selected weights, and that of a divergence.
            stopped_step: The step at which `train.patience` ended the run, if it did.
            max_grad_norm, spikes: The largest gradient norm before clipping, and the number of steps whose loss was
                over three times its running mean.
            sparsity, largest_activation, kurtosis: Of the hidden sites' outputs: the mean share of exact zeros, the
                largest magnitude, and the highest kurtosis.
            sparsity_at_1pct: The sparsity at which zeroing the smallest outputs first raises the loss by 1%.
            unrounded_loss, int8_loss, fp8_loss: The validation loss on the measured examples, and with the sites'
                outputs rounded.
        """
        reached = hidden.tolerated(measured := hidden.measurement(run.record), self.results.table.constant.get("val"))
        yield {
            **_run(run),
            "seed": self.results.table.seed_names.get(run.seed, run.seed),
            **_fields(run.trial, "knobs", "recipe"),
            "status": run.status,
            "val": _scores(run.val),
            "test": _scores(run.test),
            **_fields(run.record, *_RUN_FIELDS),
            **hidden.run_figures(measured),
            "sparsity_at_1pct": reached and reached.sparsity,
        }

    def curves(self, run: RunRow) -> Iterator[Row]:
        """Yield one row for each run, stage and evaluation.

        Fields:
            id, seed, learning_rate: As in `runs`.
            step, train_loss: The step of the evaluation, and the mean training loss since the one before.
            val_METRIC: Each metric's validation score.
            knob_PATH: The value of each learned parameter of the activation.
            largest_SITE: The largest magnitude of each hidden site's outputs, at up to 11 of the evaluations.
        """
        if run.record and run.status != "crashed":
            found, names = run.record.curves, _run(run)
            series = {"step": found.step, "train_loss": found.train_loss}
            series |= {f"val_{name}": values for name, values in found.val.items()}
            series |= {f"knob_{path}": values for path, values in found.knobs.items()}
            peaks = hidden.peaks_of(run.record)
            for index, step in enumerate(found.step):
                row = names | {name: values[index] for name, values in series.items() if index < len(values)}
                if peaks and step in peaks.step:
                    row |= {f"largest_{site}": values[peaks.step.index(step)] for site, values in peaks.largest.items()}
                yield row

    def scores(self, group: ComparisonGroup) -> Iterator[Row]:
        """Yield the scores that decide, as the table that `judge` reads.

        Fields:
            seed, score, diverged: The run's seed, its score in the deciding metric, and whether it diverged.
            flops, steps, params, step_seconds: The FLOPs and steps of the whole run, its parameters, and its step time.
        """
        for cell in () if group.arm.reference or group.is_faulty else group.cells:
            arm, values = cell.arm, cell.values(self.results.split)
            for seed in filter(values.__contains__, cell.seeds):
                yield {
                    "model": bracketed(arm.written_model, arm.ablation),
                    **({"rung": arm.rung} if arm.rung else {}),
                    "activation": arm.name,
                    "seed": self.results.table.seed_names.get(seed, seed),
                    "score": values[seed],
                    "diverged": cell.rows[seed].diverged,
                    "flops": arm.total_flops or None,
                    "steps": arm.steps if arm.steps > 1 or cell.plan else None,
                    **({"params": arm.params} if arm.params else {}),
                    **({"step_seconds": _step_seconds(cell.cost, seed)} if cell.cost else {}),
                }

    def arms(self, group: ComparisonGroup) -> list[Row]:
        """Return one row for each arm and reported stage.

        Fields:
            baseline, reference: Whether the arm is a baseline, and whether its model has no activation.
            val, test: Each metric's mean over seeds, with its interval.
            seeds, diverged, collapsed: The number of runs, of those that diverged, and of the others that did not beat
                a constant predictor.
            spread: The standard deviation of the deciding metric over seeds.
            width, params, flops, steps: The matched width, the parameters, the FLOPs of one step, and the steps.
            mismatch: The relative excess of the matched quantity over the model as written.
            init, notes: The initialisation rule, and the ways in which the arm departs from the study's rules.
            learning_rate, knobs, recipe: The setting of these runs.
            trials, tuning_seeds: The number of trials, and of the seeds that chose among them.
            edge: `lowest`, `highest` or `only` if a better learning rate may lie beyond those tried.
            no_valid_setting: Whether every trial diverged.
            expected_best: The expected validation score of the best of 1, 2, ... random trials.
            best_loss, rate_sensitivity: The best trial's validation loss, and how far the mean trial's is above it.
            step_seconds, step_seconds_low, step_seconds_high: The median and the quartiles of the step time.
            time_ratio, time_ratio_low, time_ratio_high, memory_ratio: The step time, with its interval, and the peak
                memory, relative to the first baseline.
            peak_bytes, allocator_bytes: The peak memory on one device, according to the compiler and to the allocator.
            compile_seconds, inference_seconds: The time to compile, and that of one batch's forward pass.
            examples_per_second, tokens_per_second, matrix_rate_share: The throughput, and the FLOPs per second as a
                share of a large matrix product's.
            timed_stack_size, timed_devices, untimed: How many runs and devices were timed together, or why there are no
                times.
            seeds_reaching_baseline, steps_to_baseline, seconds_to_baseline: How many seeds reach the first baseline's
                validation score, and the median steps and time until they do.
            max_grad_norm, spikes: The largest gradient norm and the number of loss spikes, over all runs.
            dead, saturated, sparse: After training, the shares of units with no gradient, of inputs with a derivative
                under 0.01, and of outputs that are 0.
            sparsity, largest_activation, kurtosis, sparsity_at_1pct, unrounded_loss, int8_loss, fp8_loss: As in `runs`,
                as means over seeds.
            int8_increase, fp8_increase: The rise in loss from that rounding, with its interval.
            deployment_seeds, seeds_within_1pct: The number of runs so measured, and of those that no threshold cost 1%.
            fault: What a fault of an earlier release did to these runs, if any did.
        """
        if group not in self._arms:
            self._arms[group] = [self._arm(group, cell) for cell in group.cells]
        return self._arms[group]

    def _arm(self, group: ComparisonGroup, cell: Cell) -> Row:
        results, first = self.results, next(iter(group.baselines), None)
        selection = cell.selection if cell.stage == "tuned" else Selection()
        time = time_ratio(cell.cost, first.cost) if first else None
        reached = reach(cell, first, results.metric) if first else None
        rates = sensitivity(results.study, selection) if results.study else None
        return {
            "stage": cell.stage,
            **_names(cell.arm),
            **self._held(
                "tuning",
                learning_rate=cell.trial.learning_rate if cell.trial else None,
                knobs=cell.trial.knobs if cell.trial else {},
                recipe=cell.trial.recipe if cell.trial else {},
                trials=len(selection.ranking),
                tuning_seeds=selection.seeds,
            ),
            "seeds": len(cell.rows),
            "diverged": cell.diverged,
            "val": self._estimates(cell, "val"),
            "test": self._estimates(cell, "test"),
            **_fields(cell.cost, "step_seconds"),
            **self._held("costs", **_fields(cell.cost, *_COST_FIELDS)),
            "time_ratio": time and time.mean,
            "time_ratio_low": time and time.low,
            "time_ratio_high": time and time.high,
            "memory_ratio": memory_ratio(cell.cost, first.cost) if first else None,
            **_fields(cell.arm, "baseline", "reference"),
            **_fields(cell.plan, *_SIZE_FIELDS),
            **stability(cell, results.split, results.constant),
            "rate_sensitivity": rates and rates[0],
            "best_loss": rates and rates[1],
            **self._held(
                "tuning",
                no_valid_setting=cell.no_valid_setting,
                edge=selection.edge,
                expected_best=expected_best(selection),
            ),
            "seeds_reaching_baseline": reached and reached.reached,
            "steps_to_baseline": reached and reached.steps,
            "seconds_to_baseline": reached and reached.seconds,
            **hidden.arm_figures(cell, results.alpha, results.table.constant.get("val")),
            **({"fault": cell.arm.fault} if cell.arm.fault else {}),
            "_cell": cell,
            "_time": time,
            "_reach": reached,
        }

    def _estimates(self, cell: Cell, split: SplitName) -> dict[str, Estimate] | None:
        found = {metric: cell.estimate(split, metric) for metric in self.results.table.metrics}
        return {metric: score for metric, score in found.items() if score} or None

    def _held(self, evidence: Evidence, **fields: Any) -> Row:
        return fields if evidence in self.results.holds else dict.fromkeys(fields)

    def sites(self, group: ComparisonGroup) -> Iterator[Row]:
        """Yield one row for each arm, reported stage and hidden site.

        Fields:
            site, seeds: The site's name, and the number of measured runs.
            sparsity, largest_activation, kurtosis: The share of exact zeros, the largest magnitude and the kurtosis of
                its outputs, as means over seeds.
        """
        return _by_arm(group, hidden.site_figures)

    def thresholds(self, group: ComparisonGroup) -> Iterator[Row]:
        """Yield one row for each arm, reported stage and threshold under which hidden activations are zeroed.

        Fields:
            level, seeds: The threshold as a quantile of each site's nonzero magnitudes, and the number of measured
                runs.
            sparsity, loss, increase: The resulting share of zeros, the loss, and its relative rise, with their
                intervals.
        """
        return _by_arm(group, lambda cell: hidden.threshold_figures(cell, self.results.alpha))

    def peaks(self, group: ComparisonGroup) -> Iterator[Row]:
        """Yield one row for each arm, reported stage, hidden site and measured step.

        Fields:
            site, step, seeds: The site's name, the step, and the number of measured runs.
            largest_activation: The geometric mean of the largest magnitude, with its interval.
        """
        return _by_arm(group, lambda cell: hidden.peak_figures(cell, self.results.alpha))

    def loads(self, group: ComparisonGroup) -> Iterator[Row]:
        """Yield one row for each arm, reported stage, layer of experts and expert, from the busiest down.

        Fields:
            site, rank, seeds: The layer's name, the expert's rank by load, and the number of measured runs.
            load, unused: The expert's share of the router's choices, with its interval, and the share of seeds in which
                it is 0.
        """
        return _by_arm(group, lambda cell: hidden.load_figures(cell, self.results.alpha))

    def comparisons(self, found: Comparison) -> Iterator[Row]:
        """Yield one row for each candidate, baseline, stage and split. It also has the fields of `effects`.

        Fields:
            baseline, score, baseline_score: The baseline, and the two arms' means over the seeds that both have.
            joint_low, joint_high: The interval over seeds and test examples.
            widened_low, widened_high: That interval, widened for luck in tuning.
            luck: The lead that a win needs, to exceed luck in tuning.
            result: `better`, `worse`, `equivalent`, `no better` or `inconclusive`, after every check.
            stopped_by: The check that stopped a sharper result: `correction`, `margin`, `examples`, `luck`, `edge`,
                `own edge` or `missing seeds`.
        """
        (row,), joint, widest = self.effects(found), found.joint, widened(found)
        ours, theirs = sentences.means(found)
        yield row | {
            **_baseline(found.baseline.arm),
            "joint_low": joint and joint.low,
            "joint_high": joint and joint.high,
            "luck": luck(found),
            "score": ours,
            "baseline_score": theirs,
            "widened_low": widest and widest.low,
            "widened_high": widest and widest.high,
            "result": outcome(found),
            "stopped_by": sentences.stopped_by(found),
            "_joint": joint,
            "_widened": widest,
        }

    def effects(self, found: Comparison) -> Iterator[Row]:
        """Yield one row for each ablated arm, stage and split, which compares it with the arm as written.

        Fields:
            metric, margin: The deciding metric, and the margin in its units.
            difference, low, high, level: The mean difference, which is positive for an improvement, its interval over
                seeds, and that interval's significance level.
            method, pairs: `paired` or `welch`, and the number of seeds that both arms have.
            p, p_holm, p_equivalent_holm, family: The p-value, the same after Holm's correction, the corrected p-value
                for equivalence, and the number of comparisons corrected for.
            verdict: `better`, `worse`, `equivalent` or `inconclusive`, from the seeds alone.
            seeds_needed: An estimate of the fresh seeds that would give a verdict four times in five.
        """
        yield {
            **_compared(found),
            "metric": self.results.metric.name,
            **_fields(found.test, *_TEST_FIELDS, "seeds_needed", "margin"),
            "level": found.test.level or found.test.alpha,
            "method": "welch" if found.test.unpaired else "paired",
            "_comparison": found,
            "_difference": found.test.estimate,
        }

    def survivals(self, found: Survival) -> Iterator[Row]:
        """Yield one row for each comparison with a baseline under an ablation.

        Fields:
            baseline: The baseline.
            verdict, verdict_as_written, survives: The verdict with the ablation and without it, and whether they agree.
        """
        yield {
            **_compared(found.ablated),
            **_baseline(found.ablated.baseline.arm),
            "verdict_as_written": found.written.test.verdict,
            "verdict": found.ablated.test.verdict,
            "survives": found.survives,
        }

    def decisions(self, group: ComparisonGroup) -> Iterator[Row]:
        """Yield one row for each candidate, model and rung.

        Fields:
            finding: `wins`, `loses`, `ties`, `no better`, `less stable`, `too costly` or `unsettled`.
            standing, changes: `confirmatory`, `provisional`, `exploratory` or `imported`, and what made it exploratory.
            seeds, stop: The number of seeds used, and why no more were: `found`, `cap`, `test split` or `out of reach`.
            sentence, reasons, scope: The finding in words, its parts as a list, and the conditions under which it
                holds.
            next: A command that could settle the finding, or null.
        """
        scope = wording.scope(self.results, group)
        for decision in self.results.decisions_of(group):
            statement = findings.statement(self.results, decision)
            yield {
                **_names(decision.cell.arm),
                **_fields(decision, "finding", "standing", "changes", "split"),
                "seeds": len(decision.cell.scores[decision.split]),
                "stop": decision.stop,
                "reasons": list(filter(None, [statement.result, *statement.reasons, wording.standing(decision)])),
                "sentence": statement.paragraph,
                "next": statement.next,
                "scope": scope,
            }

    def recipes(self, group: ComparisonGroup) -> Iterator[Row]:
        """Yield one row for each arm and combination of the values in `tune.recipe`.

        Fields:
            recipe, learning_rate: The combination, and the arm's best rate under it.
            score, diverged, rank: That trial's validation score and diverged seeds, and the arm's rank under the
                recipe.
            ranking_depends_on_recipe: Whether two arms clearly change places from one recipe to another.
        """
        if (found := dependence(self.results.study, group)) is None:
            return
        for under in found.recipes:
            for rank, (cell, best) in enumerate(under.best.items(), 1):
                yield {
                    **_names(cell.arm),
                    "recipe": under.recipe,
                    "learning_rate": best.trial.learning_rate,
                    **_fields(best, "score", "diverged"),
                    "rank": rank,
                    "ranking_depends_on_recipe": None if group.is_faulty else bool(found.reversals),
                }

    def settings(self, group: ComparisonGroup) -> Iterator[Row]:
        """Yield one row for each arm and setting among which `judge` chose.

        Fields:
            setting, chosen, validation: The values of the `--over` columns, whether they won, and their mean validation
                score.
            seeds, diverged, unfinished: The setting's numbers of runs.
            edges: The columns in which a better value may lie beyond those tried.
        """
        return sweeps.rows(group)

    def speedups(self, ladder: Ladder) -> Iterator[Row]:
        """Yield one row for each candidate, baseline and rung of a ladder.

        Fields:
            baseline, flops: The baseline, and the candidate's training FLOPs.
            compute, time: How many times the candidate's FLOPs or time the baseline needs for the same score, with
                intervals.
            extrapolated: Whether the candidate's score lies beyond those of the baseline's rungs.
            reason, note: Why there is no figure, or why it is in doubt.
        """
        for each in ladder.scaling.speedups:
            fields = _fields(each, "rung", "flops", "compute", "time", "extrapolated", "reason", "note")
            yield _ladder_names(ladder, each.activation, each.baseline) | fields

    def trends(self, ladder: Ladder) -> Iterator[Row]:
        """Yield one row for each candidate and baseline of a ladder.

        Fields:
            baseline, rungs, extrapolated: The baseline, the rungs that have a speed-up, and whether any is
                extrapolated.
            slope: The slope of the compute speed-up against FLOPs, both as logarithms, with its interval.
            trend, reason: `grows`, `fades`, `holds` or `unsettled`, and why it is unsettled.
            p_holm, family: The slope's corrected p-value, and the number of trends corrected for.
            finding, sentence: The candidate's finding on the ladder, and the sentence to quote.
        """
        for each in ladder.scaling.trends:
            yield {
                **_ladder_names(ladder, each.activation, each.baseline),
                **_fields(each, "slope", "trend", "p_holm", "family", "rungs", "extrapolated", "reason"),
                "finding": ladder.deciding(each.activation).finding if ladder.decisions_of(each.activation) else None,
                "sentence": findings.ladder_sentence(ladder, each.activation),
                "_per_tenfold": each.per_tenfold,
            }

    def fits(self, ladder: Ladder) -> Iterator[Row]:
        """Yield one row for each baseline of a ladder, with its power law of score against FLOPs.

        Fields:
            rungs, exponent, floor: The fitted rungs, the law's exponent, and the score that it approaches.
            r_squared, misfit: The explained variance, and the residuals' size relative to the fall between rungs.
            left_out, left_out_holding_one: How many rungs were predicted from the others as a check, and how many of
                those intervals hold the true speed-up of 1.
            reason: Why the law gives no speed-ups.
        """
        for name, fit in ladder.scaling.fits.items():
            holds_one = ladder.left_out[name]
            yield {
                **_ladder_names(ladder, name),
                **_fields(fit, "rungs", "exponent", "floor"),
                **_fields(fit.curve, "r_squared", "misfit"),
                "reason": fit.reason,
                "left_out": len(holds_one),
                "left_out_holding_one": sum(holds_one),
            }


def public(row: Row) -> Row:
    """Drop the fields that serve only the tables."""
    return {name: value for name, value in row.items() if name[0] != "_"}


def flat(row: Mapping[str, Any], prefix: str = "") -> Row:
    """Flatten a nested row into columns, such as `val_accuracy` for a mean and `val_accuracy_low` for its bound."""
    columns: Row = {}
    for name, value in row.items():
        if isinstance(value, Estimate | dict):
            columns |= flat(asdict(value) if isinstance(value, Estimate) else value, f"{prefix}{name}_")
        elif isinstance(value, list | tuple):
            columns[prefix + name] = "; ".join(map(str, value))
        elif name not in ("val", "test"):
            columns[prefix.rstrip("_") if name == "mean" else prefix + name] = value
    return columns


def _fields(source: object, *names: str) -> Row:
    return dict.fromkeys(names) if source is None else {name: getattr(source, name) for name in names}


def _names(arm: ScoredArm) -> Row:
    named = {"name": arm.name} if arm.name != arm.activation else {}
    where = {"ablation": arm.ablation, "rung": arm.rung}
    return {"model": arm.model, "activation": arm.activation, **named, **where, "_name": arm.name}


def _by_arm(group: ComparisonGroup, figures: Callable[[Cell], Iterable[Row]]) -> Iterator[Row]:
    return ({"stage": cell.stage, **_names(cell.arm), **row} for cell in group.cells for row in figures(cell))


def _compared(found: Comparison) -> Row:
    return {"stage": found.candidate.stage, "split": found.split, **_names(found.candidate.arm)}


def _baseline(arm: ScoredArm) -> Row:
    return {"baseline": arm.activation, "_baseline": arm.name}


def _ladder_names(ladder: Ladder, name: str, baseline: str | None = None) -> Row:
    found = _names(ladder.cells(name)[0].arm) | {"model": ladder.model, "rung": None}
    where = {key: found.pop(key) for key in ("ablation", "rung")}
    return found | (_baseline(ladder.cells(baseline)[0].arm) if baseline else {}) | where


def _run(run: RunRow) -> Row:
    rate = run.trial.learning_rate if run.trial else None
    return {"id": run.id, "stage": run.stage, **_names(run.arm), "seed": run.seed, "learning_rate": rate}


def _step_seconds(cost: Cost, seed: int) -> float | None:
    return cost.by_seed.get(seed) if isinstance(cost, RunTimes) else cost.step_seconds


def _scores(found: Scores | None) -> Row | None:
    return {**found.metrics, "n": found.n} if found else None
