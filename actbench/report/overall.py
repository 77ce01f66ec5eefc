"""The main table: activations down the side, tasks across the top, a mean rank, the cost, and a sentence on each."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from statistics import median_low
from typing import Any

from actbench.analysis.across import OverallRow, Pooled, TaskFacts, TaskScore
from actbench.analysis.ranks import RESAMPLES
from actbench.analysis.scores import bracketed, grouped
from actbench.report import numbers
from actbench.report.numbers import MISSING
from actbench.report.table import Column, Heading, Score, Table, listing, tabulate

_Row = dict[str, Any]
_LONGEST_NAME = 22
_MOST_DIGITS = 5
_METRICS = {"accuracy": "acc.", "bits_per_byte": "BPB", "perplexity": "PPL", "macro_f1": "F1"}
_SPLITS = {"val": "validation", "test": "test", "mixed": "test and validation"}
_GAPS = {"absent": "–", "missing": "no result", "unfinished": "pending"}
_VERBS = {
    "wins": "wins",
    "loses": "loses",
    "less stable": "is less stable",
    "too costly": "is too costly",
    "ties": "ties",
    "no better": "is no better",
    "unsettled": "is unsettled",
}
_COUNTED = ("ties", "no better", "unsettled")
"""The findings whose tasks a sentence counts without naming them."""


def summary(found: Pooled) -> _Row:
    """Return what the JSON of the main table holds.

    Fields:
        table: A row for each activation, with its `mean_rank`, overall `finding`, `sentence`, `time_ratio`,
            `estimated_time_ratios` and `cells`. Each task's cell has `mean`, `sd`, `seeds`, `finding`, `holds_overall`
            and `is_best`, or the `reason` why it is empty.
        tasks, columns: The tasks' names, and each one's metric, direction, stage, split and devices.
        standings: The mean ranks with their intervals, the interquartile means and the probabilities of improvement.
        ranked_tasks, left_out: The tasks that the ranks cover, and the activations that they leave out.
    """
    fields, names = asdict(found), _short_names(found.tasks)
    for row, own in zip(fields["table"], found.table, strict=True):
        row["sentence"] = _sentence(found, own, names)
    return fields


def rows(found: Pooled | None) -> Iterator[_Row]:
    """Yield one row for each activation and task, at full precision.

    Fields:
        task, metric, higher_is_better: The task, and the metric of its scores.
        score: The mean over seeds. The other fields of a cell of the main table are here too.
        mean_rank, overall_finding: The activation's mean rank and finding over all tasks.
    """
    for row in found.table if found else ():
        for task, cell in row.cells.items():
            facts, fields = found.columns[task] if found else TaskFacts(), asdict(cell)
            yield {
                "activation": row.activation,
                "task": task,
                "metric": facts.metric,
                "higher_is_better": facts.higher_is_better,
                "split": facts.split,
                "score": fields.pop("mean"),
                **fields,
                "mean_rank": row.mean_rank,
                "overall_finding": row.finding,
            }


def wide_rows(found: Pooled) -> Iterator[_Row]:
    """Yield the table's own rows at full precision, with columns such as `mlp_mean` and `mlp_finding`."""
    standings = {standing.activation: asdict(standing) for standing in found.standings}
    for row in summary(found)["table"]:
        own = {name: row[name] for name in ("activation", "baseline", "mean_rank", "finding")}
        for task, cell in row["cells"].items():
            facts = found.columns[task]
            fields = {name: cell[name] for name in ("mean", "sd", "seeds", "finding", "is_best", "reason")}
            own |= {f"{task}_{name}": value for name, value in fields.items()}
            own |= {f"{task}_metric": facts.metric, f"{task}_split": facts.split}
        costs = {"time_ratio": row["time_ratio"], "estimated_time_ratio": row["estimated_time_ratios"]}
        yield own | costs | standings.get(row["activation"], {}) | {"sentence": row["sentence"]}


def beside(arms: Sequence[_Row], overall: Sequence[_Row]) -> list[_Row]:
    """Add the main table's figures to the rows of a table's arms, for the format that has only one kind of row."""
    fields = "sd", "finding", "is_best", "mean_rank", "overall_finding"
    own = {(row["task"], row["activation"]): {key: row[key] for key in fields} for row in overall}
    return [arm | own.get((bracketed(arm["model"], arm["rung"]), arm["activation"]), {}) for arm in arms]


def table(found: Pooled) -> Table:
    """Make the main table, with its sentences and notes."""
    names = _short_names(found.tasks)
    columns: list[tuple[str, list[str]]] = [
        ("activation", [row.activation + "*" * row.baseline for row in found.table])
    ]
    for task, facts in found.columns.items():
        entries = _entries([(row, row.cells[task]) for row in found.table])
        columns.append((Heading(names[task], _unit(found, facts)), entries))
    covered = numbers.count(len(found.ranked_tasks), "task") * (0 < len(found.ranked_tasks) < len(found.tasks))
    figures = [(Heading("mean rank", covered), [row.mean_rank for row in found.table]), *_costs(found)]
    columns += [(name, [MISSING if value is None else f"{value:.2f}" for value in values]) for name, values in figures]
    is_imported = any(facts.metric and not facts.split for facts in found.columns.values())
    title = f"Across {numbers.count(len(found.tasks), 'task')}: " + "untuned " * (found.stage == "swap")
    title += f"{_SPLITS[found.split]} " * bool(found.ranked_tasks and not is_imported) + "scores"
    sentences = [sentence for row in found.table if (sentence := _sentence(found, row, names))]
    header, body = [name for name, _ in columns], list(zip(*(entries for _, entries in columns), strict=True))
    return Table(title, header, body, list(_notes(found, names)), summary=sentences, is_main=True)


def standings(found: Pooled) -> Table:
    """Show the ranks with their intervals, and two other summaries that need no common unit."""
    show, has_scale = partial(numbers.with_bounds, sign=""), any(each.iqm for each in found.standings)
    chances = {f"P(> {name})": name for name in found.baselines}
    own = [vars(each) | {key: each.improvement.get(name) for key, name in chances.items()} for each in found.standings]
    columns = [
        Column("activation", "activation"),
        Column("mean rank", "rank", show),
        Column("IQM", "iqm", show, has_scale),
        *(Column(name, name, show) for name in chances),
    ]
    scale = f"scaled so that a constant predictor is 0 and {listing(found.baselines[:1])} is 1"
    note = (
        f"IQM is the interquartile mean of scores {scale}, so higher is better. " * has_scale
        + "P is the chance that a run beats one of the baseline's. " * bool(chances)
        + f"In brackets are {numbers.level(found.alpha)} intervals from {RESAMPLES:,} resamples of each task's seeds. "
        "They are not adjusted, give no finding, and hold for these tasks only."
    )
    return tabulate(f"Ranks over {numbers.count(len(found.ranked_tasks), 'task')}", own, columns, [note])


def _short_names(tasks: Sequence[str]) -> dict[str, str]:
    """Return the tasks' headings: their names if those are short, or the words in which they differ, or numbers."""
    words = [re.findall(r"[^(),:\s/\\]+", task) for task in tasks]
    common = set.intersection(*map(set, words)) if words else set()
    own = [[word for word in each if word not in common and not word.isdigit()] for each in words]
    for names in (tasks, *([" ".join(each[:most]) for each in own] for most in (None, 1))):
        if len(set(names)) == len(tasks) and all(0 < len(name) <= _LONGEST_NAME for name in names):
            return dict(zip(tasks, names, strict=True))
    return {task: f"task {number}" for number, task in enumerate(tasks, 1)}


def _unit(found: Pooled, facts: TaskFacts) -> str:
    if facts.metric is None:
        return ""
    split = {"val": "val. ", "test": "test "}[facts.split] if found.split == "mixed" and facts.split else ""
    name = _METRICS.get(facts.metric) or numbers.metric_name(facts.metric)
    return f"{split}{name} {'↑' if facts.higher_is_better else '↓'}"


def _entries(column: Sequence[tuple[OverallRow, TaskScore]]) -> list[str]:
    """Format one task's scores, all down to the digit that a typical standard deviation supports."""
    means = [cell.mean for _, cell in column if cell.mean]
    digits = [numbers.last_digit(cell.sd, cell.mean or 0) for _, cell in column if cell.sd]
    # Even the smallest mean keeps two digits, and no mean has more than a reader can take in.
    digit = min(
        [median_low(digits) if digits else 9, *(numbers.last_digit(None, mean) + bool(digits) for mean in means)]
    )

    def entry(row: OverallRow, cell: TaskScore) -> str:
        if cell.mean is None:
            return _GAPS.get(cell.gap or "", cell.gap or "")
        own = max(digit, numbers.last_digit(None, cell.mean) + 3 - _MOST_DIGITS) if cell.mean else min(digit, 0)
        spread = "" if cell.sd is None else f"±{numbers.rounded(cell.sd, own)}"
        spread += "†" * bool(cell.diverged) + "*" * (cell.baseline and not row.baseline)
        return Score(numbers.rounded(cell.mean, own), spread, cell.finding or "", cell.is_best)

    return [entry(row, cell) for row, cell in column]


def _costs(found: Pooled) -> Iterator[tuple[Heading, list[float | None]]]:
    """Yield the column of measured step times, and one of estimates for each machine that has a forecast."""
    if any(row.time_ratio for row in found.table):
        kinds = {facts.backend.upper() for facts in found.columns.values() if facts.backend}
        yield Heading("time", kinds.pop() if len(kinds) == 1 else ""), [row.time_ratio for row in found.table]
    machines = dict.fromkeys(machine for row in found.table for machine in row.estimated_time_ratios)
    for machine in machines:
        name = machine if len(machines) > 1 else "GPU"
        yield Heading("time", f"{name} est."), [row.estimated_time_ratios.get(machine) for row in found.table]


def _sentence(found: Pooled, row: OverallRow, names: Mapping[str, str]) -> str | None:
    """Sum up a candidate, with each task's finding counted, and with those that the correction leaves in doubt."""
    if row.finding is None:
        return None
    entered = {task: cell for task, cell in row.cells.items() if cell.gap != "absent" and not cell.baseline}
    by_finding: Mapping[Any, list[str]] = grouped(entered, lambda task: entered[task].finding)
    which = " that it enters" * any(cell.gap == "absent" for cell in row.cells.values())
    clauses: list[str] = []
    for finding, verb in (*_VERBS.items(), (None, "has no finding")):
        if not (tasks := [names[task] for task in by_finding.get(finding, ())]):
            continue
        if len(entered) == 1:
            where = tasks[0] + f", the only task{which}" * bool(which)
        elif len(tasks) == len(entered):
            where = f"{'both' if len(tasks) == 2 else f'all {len(tasks)}'} tasks{which}"
        else:
            where = f"{len(tasks)}" + f" of the {len(entered)} tasks{which}" * (not clauses)
            where += f" ({listing(tasks)})" * (finding not in _COUNTED)
        clauses.append(f"{verb}{_rivals(found, row) * (finding == 'loses')} on {where}")
    is_provisional = any(found.columns[task].split == "val" for task in entered)
    standing = ["provisional"] * is_provisional + ["exploratory"] * any(task in found.exploratory for task in entered)
    text = row.activation + f" ({listing(standing)})" * bool(standing)
    if row.finding == "mixed":
        text += " has mixed results: it"
    elif row.finding in _VERBS and list(by_finding) != [row.finding]:
        text += f" {_VERBS[row.finding]} overall: it"
    text += f" {listing(clauses)}"
    if doubted := [names[task] for task, cell in entered.items() if cell.holds_overall is False]:
        subject = "findings on {} do" if doubted[1:] else "finding on {} does"
        text += f"; the {subject.format(listing(doubted))} not hold after the correction"
    return f"{text}."


def _rivals(found: Pooled, row: OverallRow) -> str:
    """Name the baselines that a candidate loses to, if there are several to choose from. A loss needs only one."""
    losses = {task: cell.lost_to for task, cell in row.cells.items() if cell.lost_to}
    counts = [sum(other.cells[task].baseline for other in found.table) for task in losses]
    if counts == list(map(len, losses.values())):
        return " to every baseline" * (max(counts, default=0) > 1)
    word = "and" if len(set(losses.values())) == 1 else "or"
    return f" to {listing(dict.fromkeys(name for names in losses.values() for name in names), word)}"


def _notes(found: Pooled, names: Mapping[str, str]) -> Iterator[str]:
    def tasks(chosen: Iterable[str]) -> str:
        return listing(names[task] for task in chosen)

    def where(holds: Callable[[TaskFacts], object]) -> list[str]:
        return [task for task, facts in found.columns.items() if facts.metric and holds(facts)]

    cells = [cell for row in found.table for cell in row.cells.values()]
    diverged = " † Some runs diverged, and count in the mean." * any(cell.diverged for cell in cells)
    if seeds := [cell.seeds for cell in cells if cell.seeds]:
        yield (
            f"* Baseline. A cell has the mean of {numbers.span(seeds, 'seed')} ± their standard deviation, and that "
            "task's finding against all its baselines. The arrows point to better scores. Bold marks the best mean "
            f"and those that cannot be told from it.{diverged}"
        )
    if any(row.finding for row in found.table):
        candidates = numbers.count(sum(not row.baseline for row in found.table), "candidate")
        yield (
            f"The sentences are corrected for {numbers.count(len(found.tasks), 'task')} and {candidates}: the chance "
            f"of any false win is at most {100 * found.alpha:.2g}%, as is that of any false loss. An overall win needs "
            "a win on most tasks and a loss on none, and an overall loss the reverse."
        )
    if found.ranked_tasks:
        yield " ".join([*_on_ranks(found, tasks), *_on_costs(found, tasks)])
    if gaps := list(_gaps(found, tasks)):
        yield f"Empty cells: {'; '.join(gaps)}."
    caveats = {
        "Not tested, so these are validation scores, which also chose the settings and cannot show a win": where(
            lambda facts: facts.deciding_split == "val"
        ),
        "Tested, but shown on validation like the others, and so without findings": where(
            lambda facts: facts.split != facts.deciding_split
        ),
        "Not tuned, which rules out a win": where(lambda facts: facts.deciding_stage == "swap"),
        "Tuned, but shown untuned like the others, and so without findings": where(
            lambda facts: facts.stage != facts.deciding_stage
        ),
        "Unfinished": found.incomplete,
        "Exploratory, since the question changed after a look at the test set": found.exploratory,
        "Not independent, since an earlier task has the same runs": found.repeated,
    }
    for caveat, chosen in caveats.items():
        if chosen:
            yield f"{caveat}: {'all tasks' if len(chosen) == len(found.tasks) > 1 else tasks(chosen)}."
    if renamed := [f"{name} is {task}" for task, name in names.items() if name != task]:
        yield f"Tasks: {'; '.join(renamed)}."


def _on_ranks(found: Pooled, tasks: Callable[[Iterable[str]], str]) -> Iterator[str]:
    yield "Ranks are by mean score, and 1 is best."
    if len(found.ranked_tasks) < len(found.tasks):
        yield f"They leave out {tasks(task for task in found.tasks if task not in found.ranked_tasks)}, with no scores."
    if found.left_out:
        yield (
            f"Not ranked, for lack of a score on some task: {listing(found.left_out)}. The others are ranked among "
            "themselves on every task."
        )
    if any(cell.gap == "diverged" for row in found.table if row.mean_rank for cell in row.cells.values()):
        yield "An activation whose every trial diverged is ranked with a constant predictor's score."


def _on_costs(found: Pooled, tasks: Callable[[Iterable[str]], str]) -> Iterator[str]:
    has_estimates = any(row.estimated_time_ratios for row in found.table)
    if not (has_estimates or any(row.time_ratio for row in found.table)):
        return
    yield f"Time is a step's, relative to {found.reference}, as a geometric mean over the tasks that have both."
    devices = {task: facts.device for task, facts in found.columns.items()}
    forecasts = {task: facts.forecast for task, facts in found.columns.items()}
    for start, machines in (("It was measured on", devices), ("The estimate is for", forecasts)):
        by_machine = grouped((task for task in machines if machines[task]), machines.get)
        is_all = len(by_machine) == 1 and all(machines[task] for task in found.ranked_tasks)
        if named := [f"{machine}" + f" ({tasks(own)})" * (not is_all) for machine, own in by_machine.items()]:
            yield f"{start} {listing(named)}."
    if has_estimates:
        yield "An estimate comes from the compiler, with no run on a GPU, and decides nothing."


def _gaps(found: Pooled, tasks: Callable[[Iterable[str]], str]) -> Iterator[str]:
    """Yield the reason for every empty cell, with the cells that share a reason in one clause."""
    where: dict[tuple[str, str], list[str]] = {}
    for task, facts in found.columns.items():
        entered = [row.activation for row in found.table if row.cells[task].gap != "absent"]
        by_reason: dict[str, list[str]] = {facts.reason: []} if facts.reason else {}
        for row in found.table:
            if reason := row.cells[task].reason:
                by_reason.setdefault(reason, []).append(row.activation)
        for reason, activations in by_reason.items():
            is_all = activations == entered and len(entered) != 1
            where.setdefault(("all" if is_all else listing(activations), reason), []).append(task)
    for (subject, reason), own in where.items():
        yield f"{subject} on {tasks(own)}, because {reason.rstrip('.')}"
