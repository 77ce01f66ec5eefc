"""The tables of a study's report."""

from collections.abc import Iterator

from actbench.analysis.cells import Cell, ComparisonGroup
from actbench.analysis.comparisons import Comparison, stops_of
from actbench.analysis.curves import reach
from actbench.analysis.decisions import memory_ratio, time_ratio
from actbench.analysis.results import Analysis
from actbench.report import numbers, wording
from actbench.report.numbers import MISSING
from actbench.report.table import Strong, Table, listing


def scores(results: Analysis, group: ComparisonGroup, compact: bool = False) -> Table:
    """The main table, with swap and tuned side by side. `compact` suits a terminal, and leaves more to the notes."""
    stages = results.stages(group)
    tuned = group.stage == "tuned"
    rows, notes = [], []
    beside = [other for other in results.last_groups if other.reference and other.place[:2] == group.place[:2]]
    lines = [
        cells
        for model in (group, *([] if group.reference else beside))
        for cells in zip(*(stage.cells for stage in results.stages(model)), strict=True)
    ]
    for cells in lines:
        arm, last = cells[0].arm, cells[-1]
        name = arm.model if arm.reference else arm.name
        remarks = list(_remarks(results, cells, compact))
        notes += [f"\N{DAGGER} {name}: {'; '.join(remarks)}."] if remarks else []
        rows.append(
            [
                name + "*" * arm.baseline + "\N{DAGGER}" * bool(remarks),
                *(_score(results, stage, cell, compact) for stage, cell in zip(stages, cells, strict=True)),
                numbers.setting(last.trial.learning_rate if last.trial else None),
                *(_diverged(cell) for cell in (cells[-1:] if compact else cells)),
                numbers.figure(last.cost.step_seconds * 1e3 if last.cost else None),
                numbers.figure(last.cost.peak_bytes / 2**20 if last.cost and last.cost.peak_bytes else None),
                f"{arm.params:,}",
            ]
        )
    diverged = ["diverged"] if compact or not tuned else ["swap diverged", "tuned diverged"]
    costs = ["ms", "MiB"] if compact else ["ms/step", "peak MiB"]
    is_sequential = len(stops_of(results.study, group.cells[0])) > 1
    key = f"* Baseline. The mean over seeds ± its {'' if is_sequential else f'{numbers.level(results.alpha)} '}interval"
    key += f"; swap is at the rate {numbers.setting(group.cells[0].arm.swap.learning_rate)}" * tuned
    key += f", on {wording.seeds(stages[0].cells)}." if tuned and is_sequential else "."
    if compact:
        key += " ms is the time of a step, and MiB its peak memory."
    if (lanes := max((cell.cost.timed_stack_size for cell in group.cells if cell.cost), default=1)) > 1:
        key += f" Costs are one run's share of a stack of {lanes}."
    if not compact and any(isinstance(entry, Strong) for row in rows for entry in row):
        key += " Bold is better than every baseline after Holm's correction."
    return Table(
        f"{group.setting}: {wording.measure(results)}, "
        f"{wording.seeds(group.cells)}{'' if results.progress.complete else ' (incomplete)'}",
        ["activation", *(stage.stage for stage in stages), "rate", *diverged, *costs, "params"],
        rows,
        [key, *notes],
    )


def comparisons(results: Analysis, group: ComparisonGroup) -> Table:
    found = [comparison for stage in results.stages(group)[::-1] for comparison in results.compared(stage)]
    level = listing(dict.fromkeys(numbers.level(each.test.level or results.alpha) for each in found), "or")
    tested, staged = results.split == "test" and not results.is_imported, not results.is_imported
    counted = len({each.test.pairs for each in found}) > 1 and not any(each.test.unpaired for each in found)
    rows = [
        [
            comparison.candidate.arm.name,
            comparison.baseline.arm.name,
            *[comparison.candidate.stage] * staged,
            *[str(comparison.test.pairs)] * counted,
            numbers.centre(comparison.test.estimate),
            numbers.bounds(comparison.test.estimate),
            *([numbers.bounds(comparison.joint)] if tested else []),
            numbers.p_value(comparison.test.p_holm, results.alpha),
            _verdict(results, comparison),
        ]
        for comparison in found
    ]
    families = {comparison.candidate.stage: comparison.test.family for comparison in found}
    note = (
        f"A positive difference is an improvement. The intervals are {level}, "
        + ("Welch's where arms share no seeds" if any(each.test.unpaired for each in found) else "paired")
        + ", and not adjusted; p is adjusted over "
        + listing(numbers.count(size, f"{stage} " * staged + "comparison") for stage, size in families.items())
        + ", those of other looks included" * (tested and len(results.study.looks) > 1)
        + ", and for the counts at which a candidate may stop" * any(each.test.level for each in found)
        + ". "
        "In brackets are the fresh seeds that would settle an inconclusive comparison."
    )
    header = [
        *["stage"] * staged,
        *["seeds"] * counted,
        "difference",
        "over seeds",
        *(["and examples"] if tested else []),
        "Holm p",
        "verdict",
    ]
    title = wording.titled(group, f"differences in {wording.measure(results)}")
    return Table(title, ["candidate", "baseline", *header], rows, [note], labels=2 + staged)


def stability(results: Analysis, group: ComparisonGroup) -> Table:
    rows = []
    for cells in zip(*(stage.cells for stage in results.stages(group)), strict=True):
        for cell in cells:
            found = results.stability(cell)
            sensitivity = found.sensitivity
            rows.append(
                [
                    cell.arm.name,
                    cell.stage,
                    _diverged(cell),
                    MISSING if found.collapsed is None else str(found.collapsed),
                    str(found.spikes) if cell.runs else MISSING,
                    numbers.figure(found.max_grad_norm),
                    numbers.figure(found.spread, 2),
                    numbers.share(found.dead),
                    numbers.figure(sensitivity.value if sensitivity else None, 2),
                    numbers.figure(sensitivity.best_loss if sensitivity else None),
                ]
            )
    header = ["diverged", "collapsed", "spikes", "max grad norm", "spread", "dead", "rate sensitivity", "best loss"]
    note = (
        "A collapsed run stayed finite and did no better than a constant predictor. The gradient norm is before "
        f"clipping, and spread is the standard deviation of {wording.measure(results)} over seeds. Rate sensitivity is "
        "the mean over trials of min(validation loss, initial loss), minus the best loss."
    )
    title = f"{group.setting}: stability"
    return Table(title, ["activation", "stage", *header], rows, [note], labels=2)


def costs(results: Analysis, group: ComparisonGroup) -> Table:
    first, profile = next(iter(group.baselines), None), results.study.profile
    rows = []
    for cell in group.cells:
        arm, cost = cell.arm, cell.cost
        time, memory = (time_ratio(cost, first.cost), memory_ratio(cost, first.cost)) if first else (None, None)
        quartiles = (
            cost and f"{numbers.figure(cost.step_seconds_low * 1e3)}–{numbers.figure(cost.step_seconds_high * 1e3)}"
        )
        rows.append(
            [
                arm.name,
                f"{numbers.figure(cost.step_seconds * 1e3)} ({quartiles})" if cost else MISSING,
                numbers.ratio(time),
                numbers.size(cost.peak_bytes if cost else None),
                numbers.figure(memory),
                numbers.seconds(cost.compile_seconds if cost else None),
                numbers.seconds(cost.inference_seconds if cost else None),
                numbers.rate((cost.tokens_per_second or cost.examples_per_second) if cost else None),
                numbers.share(cost.matrix_rate_share if cost else None),
            ]
        )
    measured = [cell.cost for cell in group.cells if cell.cost]
    unit = "tokens" if results.study.manifest.data.task == "language" else "examples"
    against = (
        f" Ratios are to {first.arm.name}, that of time with its interval where the profile gives one." if first else ""
    )
    note = "Costs have not been measured: run `actbench profile`."
    if profile:
        note = (
            f"{wording.timing(measured, profile.environment)}{against} "
            f"Peak memory: {profile.memory_method.rstrip('.')}."
        )
    header = ["activation", "ms/step", "time ratio", "peak memory", "memory ratio", "compilation", "inference"]
    header += [f"{unit}/s", "of matrix rate"] * any(cost.examples_per_second for cost in measured)
    rows = [row[: len(header)] for row in rows]
    return Table(f"{group.setting}: cost", header, rows, [note])


def budgets(results: Analysis, group: ComparisonGroup) -> Table:
    rows = [
        [
            arm.name,
            MISSING if arm.width is None else str(arm.width),
            f"{arm.params:,} ({arm.params_mismatch:+.1%})",
            f"{arm.flops:,} ({arm.flops_mismatch:+.1%})",
            f"{arm.mismatch:+.1%}",
            f"{arm.steps:,}",
            arm.init,
        ]
        for arm in (cell.arm for cell in group.cells)
    ]
    header = ["activation", "width", "parameters", "FLOPs/step", "matched part", "steps", "init"]
    note = "Percentages are the excess over the model as written, with a plain pointwise activation."
    return Table(f"{group.setting}: budget", header, rows, [note])


def speed(results: Analysis, group: ComparisonGroup) -> Table:
    first = next(iter(group.baselines), None)
    rows = [
        [
            cell.arm.name,
            f"{found.reached} of {found.seeds}",
            "never" if found.steps is None else f"{found.steps:,}",
            numbers.seconds(found.seconds),
        ]
        for cell in group.cells
        if first and (found := reach(cell, first, results.metric_definition))
    ]
    note = (
        f"The first evaluation at which a {group.stage} run matched the baseline's selected run on the same seed: the "
        "median over seeds, and never if half did not. Time is steps times the measured step time."
    )
    target = f"{first.arm.name if first else 'the baseline'}'s validation {wording.metric_name(results.metric)}"
    title = f"{group.setting}: reaching {target}"
    return Table(title, ["activation", "reached", "steps", "time"], rows, [note])


def _score(results: Analysis, group: ComparisonGroup, cell: Cell, compact: bool) -> str:
    if cell.no_valid_setting:
        return "no setting"
    if not cell.runs:
        return "pending"
    text = numbers.plus_minus(results.score(cell), "" if compact else " ")
    return Strong(text) if results.wins(group, cell) else text


def _diverged(cell: Cell) -> str:
    return f"{cell.diverged} of {len(cell.runs)}" if cell.runs else MISSING


def _remarks(results: Analysis, cells: tuple[Cell, ...], compact: bool) -> Iterator[str]:
    arm, last = cells[0].arm, cells[-1]
    yield from (note.rstrip(".") for note in arm.notes)
    if arm.reference:
        yield "a reference row, with no activation and no verdict"
    if last.no_valid_setting:
        yield "no valid setting, because every trial diverged"
    if last.trial and (last.trial.knobs or last.trial.recipe):
        knobs = [f"{name}={numbers.setting(value)}" for name, value in last.trial.knobs.items()]
        yield "tuned to " + ", ".join(filter(None, [*knobs, wording.recipe(last.trial.recipe)]))
    if arm.timing == "measured":
        yield numbers.count(arm.steps, "step")
    for cell in cells:
        if cell.diverged and compact and cell is not last:
            yield f"{cell.diverged} of {len(cell.runs)} diverged in the swap stage"
        if 0 < len(cell.scores[results.split]) < len(cell.seeds):
            yield f"{cell.stage} has {len(cell.scores[results.split])} of {len(cell.seeds)} seeds"
    if any(cell.diverged for cell in cells):
        yield "diverged runs count with a constant predictor's score"


def _verdict(results: Analysis, comparison: Comparison) -> str:
    test = comparison.test
    if test.pairs < len(comparison.candidate.seeds) and not results.is_imported:
        return f"{test.verdict} ({numbers.count(test.pairs, 'pair')} so far)"
    if test.verdict == "inconclusive" and (seeds := wording.settling([comparison])):
        return f"inconclusive ({seeds})"
    return Strong(test.verdict) if comparison.supported else test.verdict
