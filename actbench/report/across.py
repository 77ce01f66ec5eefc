"""Tables that span ablations, models or studies."""

from collections.abc import Iterator, Sequence

from actbench.analysis.across import RESAMPLES, Agreement, Pooled
from actbench.analysis.comparisons import place
from actbench.analysis.results import Analysis
from actbench.report import numbers, wording
from actbench.report.table import Strong, Table, listing


def ablations(results: Analysis) -> Iterator[Table]:
    """Yield two tables for each ablation and model: its effect on each arm, and whether each verdict still holds."""
    written = {place(decision.cell): decision for decision in results.decisions if decision.cell.arm.ablation is None}
    for group in results.ablated:
        name, cells = group.setting, set(group.cells)
        overrides = results.study.manifest.settings.ablations.get(group.ablation or "", {})
        changes = listing(f"{key} = {value}" for key, value in overrides.items()) or "nothing"
        effects = [
            [
                effect.candidate.arm.name,
                numbers.plus_minus(results.score(effect.baseline)),
                numbers.plus_minus(results.score(effect.candidate)),
                numbers.with_bounds(effect.test.estimate),
                numbers.p_value(effect.test.p_holm, results.alpha),
                effect.test.verdict,
            ]
            for effect in results.effects
            if effect.split == results.split and effect.candidate in cells
        ]
        yield Table(
            f"{name}: effect on {group.stage} {wording.measure(results)}",
            ["activation", "as written", "ablated", "effect", "Holm p", "verdict"],
            effects,
            [f"{group.ablation} sets {changes}. A positive effect is an improvement, paired by seed."],
        )
        verdicts = [
            [
                found.ablated.candidate.arm.name,
                found.ablated.baseline.arm.name,
                found.written.test.verdict,
                found.ablated.test.verdict,
                {True: "yes", False: "no", None: numbers.MISSING}[found.survives],
            ]
            for found in results.survivals
            if found.ablated.split == results.split and found.ablated.candidate in cells
        ]
        decisions = [
            f"{decision.cell.arm.name}: {before.finding} as written, {decision.finding} under {group.ablation}"
            + ("." if decision.standing == "confirmatory" else f" ({decision.standing}).")
            for decision in results.decisions_of(group)
            if (before := written.get(place(decision.cell)))
        ]
        if decisions and (changed := results.changes(group)):
            decisions.append(f"Since a look at the test set, {'; '.join(changed)}.")
        header = ["candidate", "baseline", "as written", "ablated", "survives"]
        yield Table(f"{name}: do the verdicts survive?", header, verdicts, decisions, labels=2)


def pooled(found: Pooled) -> Table:
    again = found.repeated
    rows = [
        [
            standing.activation,
            numbers.with_bounds(standing.rank, ""),
            numbers.with_bounds(standing.iqm, ""),
            *(numbers.with_bounds(standing.improvement.get(baseline), "") for baseline in found.baselines),
        ]
        for standing in found.standings
    ]
    notes = [
        f"Rank 1 is best. IQM is the interquartile mean of scores scaled so that a constant predictor is 0 and "
        f"{found.baselines[0]} is 1. P is the chance that a run beats one of the baseline's. In brackets are "
        f"{numbers.level(found.alpha)} intervals from {RESAMPLES:,} resamples of each task's seeds, not adjusted. "
        f"They hold for these tasks only: {listing(found.tasks)}.",
        *([f"Left out, for lack of scores in some task: {listing(found.left_out)}."] if found.left_out else []),
        *([f"Incomplete, and so on fewer seeds: {listing(found.incomplete)}."] if found.incomplete else []),
        *([f"Exploratory, as their reports explain: {listing(found.exploratory)}."] if found.exploratory else []),
        *([f"Not independent, since an earlier task has the same runs: {listing(again)}."] if again else []),
    ]
    return Table(
        f"Across {len(found.tasks)} tasks: {found.stage} stage, {wording.SPLITS[found.split]} split",
        ["activation", "mean rank", "IQM", *(f"P(> {baseline})" for baseline in found.baselines)],
        rows,
        notes,
    )


def agreement(found: Sequence[Agreement]) -> Table:
    rows = [
        [
            f"{row.expected.activation} in {row.expected.model}"
            + "".join(f" [{name}]" for name in (row.expected.rung, row.expected.ablation) if name),
            f"{row.stage} {row.split} {row.metric}",
            f"{row.expected.value:.4g}",
            numbers.plus_minus(row.found, ""),
            numbers.MISSING if row.difference is None else f"{row.difference:+.2g}",
            f"{row.expected.tolerance:g}",
            "yes" if row.agrees else Strong("faulty" if row.fault else "no" if row.found else "missing"),
        ]
        for row in found
    ]
    notes = [
        f"An earlier version of actbench {fault}, so a faulty row shows nothing. `actbench run` trains its runs again."
        for fault in dict.fromkeys(row.fault for row in found if row.fault)
    ]
    header = ["arm", "figure", "expected", "found", "off by", "within", "agrees"]
    return Table(
        f"{sum(row.agrees for row in found)} of {numbers.count(len(found), 'row')} agree", header, rows, notes, labels=2
    )
