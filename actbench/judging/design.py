"""Checks that a table's runs make a fair comparison, as far as a table can show that."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from operator import attrgetter
from statistics import median

import numpy as np

from actbench.analysis.decisions import BETWEEN_PROCESSES
from actbench.analysis.paired import can_pair, check_margin
from actbench.analysis.scores import Choice, Rules, grouped
from actbench.data.sheets import column_key
from actbench.errors import InputError, unknown
from actbench.judging.options import FixableError, Options, some
from actbench.judging.reading import Reading, ScoredRun
from actbench.judging.rows import SHORTFALL
from actbench.judging.settings import ArmKey
from actbench.specs import split_list

_BETWEEN_ARMS = 0.05
"""How far an arm's budget may be from the first baseline's, as in a study by default."""


@dataclass(frozen=True)
class Group:
    """The runs of one model and rung."""

    arms: dict[str, list[ScoredRun]]
    """The runs of each activation."""
    baselines: list[str]
    """The named baselines that have runs here."""
    where: str
    """The model and rung, as they follow an arm's name in a message."""
    choices: Mapping[str, Choice]
    """How each activation's setting was chosen, if it was."""
    unfinished: Mapping[str, Sequence[str]]
    """Each activation's seeds that were left out as unfinished or diverged."""

    @property
    def model(self) -> str:
        return next(iter(self.arms.values()))[0].model

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Each candidate with each baseline."""
        return list(product([name for name in self.arms if name not in self.baselines], self.baselines))

    def sound(self, name: str) -> list[ScoredRun]:
        """Return an arm's runs that did not diverge."""
        return [run for run in self.arms[name] if not run.diverged]

    def size(self, name: str, quantity: str) -> float | None:
        """Return an arm's median flops, steps, params or step_seconds. A run that diverged may have stopped early."""
        values = [value for run in self.sound(name) or self.arms[name] if (value := getattr(run, quantity))]
        return median(values) if values else None

    def lacking(self, name: str, other: str) -> str | None:
        """Say how an arm falls short of another's seeds, or which it has lost that the other has not lost too."""
        ours, theirs = ({run.seed: run.seed_name for run in self.arms[arm]} for arm in (name, other))
        lost, is_paired = self.unfinished[name], can_pair(ours, theirs)
        if is_paired and (alone := [seed_name for seed, seed_name in theirs.items() if seed not in ours]):
            return f"lacks {len(alone)} of {other}'s {len(theirs)} seeds, namely {some(alone)}"
        # A run that crashed before it logged its seed may have been run again.
        if set(lost) - {"", *self.unfinished[other]} if is_paired else lost:
            return f"lacks {len(lost)} of its {len(ours) + len(lost)} seeds"
        return f"has fewer seeds than {other} ({len(ours)} to {len(theirs)})" if len(ours) < len(theirs) else None

    def gaps(self) -> Iterator[tuple[str, str, str]]:
        """Yield each arm that lacks seeds, the arm that it is compared with, and the gap in words."""
        for pair in self.pairs:
            for name, other in (pair, pair[::-1]):
                if gap := self.lacking(name, other):
                    yield name, other, gap


def named_baselines(runs: Sequence[ScoredRun], options: Options) -> list[str]:
    """Return the baselines one by one, and check that every model has them."""
    names = list(dict.fromkeys(run.activation for run in runs))
    texts = (" ".join(text.split()) for text in options.baselines)
    named = list(dict.fromkeys(part for text in texts for part in ([text] if text in names else split_list(text))))
    for name in named:
        if name not in names:
            message = f"the table does not hold the baseline: {unknown('activation', name, names)}"
            if len(alike := [other for other in names if other.casefold() == name.casefold()]) == 1:
                raise FixableError(message, baselines=[alike[0] if each == name else each for each in named])
            raise InputError(message)
    if not named or set(named) == set(names):
        raise InputError(f"a comparison needs a baseline and another activation, and the table has {', '.join(names)}")
    for (model, own), name in product(grouped(runs, lambda run: run.model).items(), named):
        if not any(run.activation == name for run in own):
            raise InputError(
                f"the table does not hold the baseline {name} for the model {model}. Leave that model out with "
                f"{options.spelled('where')}. If its name only repeats the activation's, give "
                f"{options.spelled('columns', {'model': ''})}."
            )
    return named


def checked(
    reading: Reading, baselines: Sequence[str], rules: Mapping[str, Rules], options: Options
) -> tuple[list[Group], list[str]]:
    """Check the design under each model's rules. Return its groups, with rungs from small to large, and warnings."""
    groups, runs = [], reading.runs
    for key, own in grouped(runs, lambda run: (run.model, run.rung)).items():
        arms = grouped(own, lambda run: run.activation)
        where = f" in {' '.join(filter(None, key))}" if any(key) else ""
        keys = {name: ArmKey(*key, name) for name in arms}
        choices = {name: reading.choices[arm] for name, arm in keys.items() if arm in reading.choices}
        unfinished = {name: reading.unfinished.get(arm, ()) for name, arm in keys.items()}
        groups.append(Group(arms, [name for name in baselines if name in arms], where, choices, unfinished))
    warnings = list(_spellings(runs))
    if runs[0].rung and not all(run.flops for run in runs):
        warnings.append(
            "Speed-ups need every run's training FLOPs in a flops column, so each rung has its findings only."
        )
    elif runs[0].rung:
        models = {model: index for index, model in enumerate(dict.fromkeys(run.model for run in runs))}

        def position(group: Group) -> tuple[int, float]:
            name = (group.baselines or list(group.arms))[0]
            return models[group.arms[name][0].model], group.size(name, "flops") or 0

        groups.sort(key=position)
        if any(run.step_seconds and not run.steps for run in runs):
            warnings.append(
                "Time speed-ups take the arms of a rung to have equal steps. A steps column says otherwise."
            )
    for group in groups:
        warnings += _unequal_runs(group, options)
        warnings += _unequal_arms(group, options)
        _check_diverged(group, rules[group.model], options)
        _check_margins(group, rules[group.model])
        if counts := rules[group.model].decision.settle_at:
            _check_counts(group, counts, options)
        else:
            warnings += _missing_seeds(group, options)
        if 0 < sum(bool(group.size(name, "step_seconds")) for name in group.arms) < len(group.arms):
            warnings.append(f"Some arms{group.where} have no step time, so their cost is not compared.")
    return groups, warnings


def _spellings(runs: Sequence[ScoredRun]) -> Iterator[str]:
    """Yield a warning for names that differ only in spelling. Refuse them if each has the runs that the other lacks."""
    columns = ("activation", "model", "rung")
    for column in columns:
        rest = attrgetter("seed", *(other for other in columns if other != column))
        distinct = filter(None, dict.fromkeys(getattr(run, column) for run in runs))
        alike = grouped(distinct, lambda name: column_key(unicodedata.normalize("NFKC", name)).strip("."))
        for first, second, *_ in (names for names in alike.values() if len(names) > 1):
            ours, theirs = ([run for run in runs if getattr(run, column) == name] for name in (first, second))
            if set(map(rest, ours)).isdisjoint(map(rest, theirs)):
                raise InputError(
                    f"{min(ours, theirs, key=len)[0].place()}: the {column}s {first!r} and {second!r} look like one. "
                    "Spell them alike, or give them names that differ in more than spelling."
                )
            yield f"The {column}s {first!r} and {second!r} are kept apart. If they are one, spell them alike."


# Budgets


def _unequal_runs(group: Group, options: Options) -> Iterator[str]:
    """Refuse a run that is shorter than its arm's longest. If the user expects that, yield a warning."""
    for name in group.arms:
        for quantity, word in (("steps", "steps"), ("flops", "FLOPs")):
            sizes = [(size, run) for run in group.sound(name) if (size := getattr(run, quantity))]
            most = max((size for size, _ in sizes), default=0)
            if not (short := [(size, run) for size, run in sizes if size < most * (1 - SHORTFALL)]):
                continue
            if not options.unequal_budgets:
                size, run = short[0]
                raise InputError(
                    f"{run.place()}: this run of {name} has {size:.10g} {word} and another has {most:.10g}, so it "
                    f"looks unfinished ({len(short)} of {len(sizes)} runs). Finish such runs, or remove their rows. If "
                    "every run ended by the same rule, such as early stopping, give "
                    f"{options.spelled('unequal_budgets', True)}."
                )
            yield f"The runs of {name}{group.where} differ in their {word}, and their median is used."
            break


def _unequal_arms(group: Group, options: Options) -> Iterator[str]:
    """Refuse an arm whose budget matches the first baseline's in none of the ways in which a study can match it.

    Those are the FLOPs, the parameters at equal steps, and the training time. If FLOPs or steps differ all the same,
    yield a warning.
    """
    first = (group.baselines or list(group.arms))[0]
    for name in (name for name in group.arms if group.sound(name) and group.sound(first)):
        ratios = {
            quantity: ours / theirs
            for quantity in ("flops", "steps", "params", "step_seconds")
            if (ours := group.size(name, quantity)) and (theirs := group.size(first, quantity))
        }
        apart = {quantity for quantity, ratio in ratios.items() if not _is_near_one(ratio)} - {"step_seconds"}
        if not apart or ("flops" in ratios and "flops" not in apart):
            continue
        words = {"flops": "FLOPs", "steps": "steps", "params": "parameters"}
        gaps = " and ".join(f"{ratios[key]:.3g} times the {word}" for key, word in words.items() if key in apart)
        gap = f"{name}{group.where} has {gaps} of {first}"
        time = ratios["steps"] * ratios.get("step_seconds", 0) if "steps" in apart else 0
        if _is_near_one(time, _BETWEEN_ARMS + BETWEEN_PROCESSES):
            yield f"Budgets match in training time only: {gap}, and {time:.3g} times its time."
        elif apart == {"flops"} and {"steps", "params"} <= ratios.keys():
            yield f"Budgets match in parameters and steps only: {gap}."
        elif options.unequal_budgets:
            yield f"Budgets do not match, so the findings compare more than activations: {gap}."
        else:
            raise InputError(
                f"the budgets do not match: {gap}, which could explain any difference. Train the arms to within "
                f"{_BETWEEN_ARMS:.0%} in FLOPs, in parameters and steps, or in time, and give those columns. To "
                f"compare them as they are, give {options.spelled('unequal_budgets', True)}."
            )


def _is_near_one(ratio: float, tolerance: float = _BETWEEN_ARMS) -> bool:
    return abs(ratio - 1) <= tolerance + 1e-9


# Scores


def _check_diverged(group: Group, rules: Rules, options: Options) -> None:
    """Refuse a score that rewards diverging.

    The score that the user gives all diverged runs may beat the median of neither the run's arm nor a baseline. A run's
    own score may beat some of them, because a constant predictor can be ahead of an arm that learned nothing.
    """
    sign = rules.metric.sign
    medians = {name: median(run.score for run in group.sound(name)) for name in group.arms if group.sound(name)}
    for name, runs in group.arms.items():
        rivals = [arm for arm in (medians if name in group.baselines else (name, *group.baselines)) if arm in medians]
        for run in (run for run in runs if run.diverged and rivals):
            rival = (max if run.has_own_score else min)(rivals, key=lambda arm: sign * medians[arm])
            if sign * run.score <= sign * medians[rival]:
                continue
            option, (better, worse) = options.spelled("diverged"), ("higher", "lower")[:: int(sign)]
            fix = f"Empty its score, and give {option}" if run.has_own_score else f"Give {option}"
            raise InputError(
                f"{run.place()}: this run diverged and counts as {run.score:g}, which is better than {rival}'s median "
                f"of {medians[rival]:g}, since {better} is better. {fix} a constant predictor's score, which is "
                f"{worse} than that of a trained model, or correct the direction."
            )


def _check_margins(group: Group, rules: Rules) -> None:
    for name, baseline in group.pairs:
        ours, theirs = (np.array([run.score for run in group.sound(arm)]) for arm in (name, baseline))
        if ours.size and theirs.size:
            fix = "Mark that run as true in a diverged column"
            check_margin(rules.decision.margin, ours, theirs, f"{baseline}{group.where}", fix)


# Seeds


def _check_counts(group: Group, counts: Sequence[int], options: Options) -> None:
    """Check that a sequential design stopped each arm at one of its counts, on the first of the baselines' seeds."""
    for name, own in group.arms.items():
        if len(own) not in counts:
            raise InputError(
                f"{name} has {len(own)} seeds{group.where}, and the design stops at {list(counts)}, its cap last. Add "
                f"the missing runs, or correct {options.spelled('settle_at')}."
            )
    for name, baseline in group.pairs:
        own = group.arms[name]
        if [run.seed for run in own] != [run.seed for run in group.arms[baseline][: len(own)]]:
            raise InputError(f"with interim counts, {name}'s seeds{group.where} must be {baseline}'s first, in order")


def _missing_seeds(group: Group, options: Options) -> Iterator[str]:
    if not (gaps := [f"{name}{group.where} {gap}" for name, _, gap in group.gaps()]):
        return
    listed = "; ".join(gaps[:5]) + f"; and so on, {len(gaps)} times in all" * (len(gaps) > 5)
    if options.missing_at_random:
        yield f"Seeds are missing, and are taken to be so for reasons unrelated to their scores: {listed}."
        return
    yield (
        f"Seeds are missing: {listed}. They may have been an arm's worst, so no finding in its favour is drawn. A run "
        "that diverged belongs in the table. If the runs were never started, or were lost for a reason unrelated to "
        f"their scores, give {options.spelled('missing_at_random', True)}. If seeds were added until a verdict "
        f"appeared, give {options.spelled('settle_at')}."
    )
