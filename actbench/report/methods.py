"""The methods paragraph, written from the score table and from a study's records."""

from collections.abc import Iterator
from typing import Any

from actbench.analysis.cautions import faults
from actbench.analysis.paired import nominal_level
from actbench.analysis.results import Analysis
from actbench.analysis.speedups import HOLDS_RULE
from actbench.config import TrainSettings
from actbench.config.recipe import is_range
from actbench.config.settings import LEADING_TRIALS
from actbench.records import DIVERGENCE_FACTOR, Arm, Manifest
from actbench.report import numbers, wording
from actbench.report.numbers import count
from actbench.report.table import listing

_AUGMENTATIONS = {"crop_black": "crop with black padding"}
_WARMUPS = {"train.warmup_steps", "train.warmup_fraction"}


def methods(results: Analysis) -> str:
    """Describe what was trained and how it was judged. How it was trained is known only if there is a study."""
    sentences = [_subject(results)]
    if results.study:
        manifest = results.study.manifest
        arms = [arm for arm in manifest.arms if arm.ablation is None]
        sentences += [*_design(results, manifest, arms), *_training(manifest, arms), *_tuning(results, manifest, arms)]
    sentences += [
        *_choices(results),
        *_divergence(results),
        *faults(results.last_groups),
        *_statistics(results),
        *_looks(results),
    ]
    return " ".join([*sentences, *_speedups(results), *_machines(results)])


def _subject(results: Analysis) -> str:
    arms = [cell.arm for group in results.last_groups for cell in group.cells if cell.arm.ablation is None]
    compared = [arm for arm in arms if not arm.reference]
    candidates = listing(dict.fromkeys(arm.name for arm in compared if not arm.baseline))
    baselines = listing(dict.fromkeys(arm.name for arm in compared if arm.baseline))
    what = f"compared {candidates} with {baselines}" if candidates else f"trained {baselines or 'a reference model'}"
    if results.study is None:
        return f"We {what} on the scores in {wording.source(results)}."
    models, data = listing(dict.fromkeys(arm.model for arm in compared or arms)), results.study.manifest.data
    return f"We {what} in {models} on {wording.source(results)} ({data.task}; {data.sizes})."


def _design(results: Analysis, manifest: Manifest, arms: list[Arm]) -> Iterator[str]:
    budget, compared = manifest.settings.budget, [arm for arm in arms if not arm.reference]
    yield from wording.data_split(results)
    if manifest.data.tokens and (tokenizer := manifest.settings.data.tokenizer):
        yield f"The tokenizer was {tokenizer}{', trained on the training split alone' * tokenizer.startswith('bpe(')}."
    yield from wording.spellings(results)
    yield from wording.search(results)
    if not results.table.is_complete:
        yield "The study is incomplete, so what follows describes its plan."
    quantity = "parameters" if budget.match == "params" else "FLOPs per step"
    if budget.match == "time":
        yield "Each arm took the steps that fit the first baseline's training time, by step times measured beforehand."
        budget, quantity = budget.sizes, "parameters"
    if budget.match == "none":
        yield "Model sizes were not matched."
    elif budget.adjust == "steps":
        yield "Widths were kept, and the number of steps was set to equalise total training FLOPs."
    elif compared:
        yield f"The largest mismatch in {quantity} was {max(abs(arm.mismatch) for arm in compared):.1%}."
    drawn = [arm for arm in arms if arm.init != "pretrained"]
    if len(drawn) < len(arms):
        yield "Runs of a pretrained model all started from its weights, at its widths, and differed in their batches."
    own = listing(dict.fromkeys(f"{arm.name}: {arm.init}" for arm in drawn if arm.init != manifest.settings.init))
    if ladder := manifest.settings.ladder:
        rungs = "; ".join(f"{name}: {wording.recipe(changes) or 'as written'}" for name, changes in ladder.items())
        yield f"The ladder had {count(len(ladder), 'rung')}, each matched and tuned on its own ({rungs})."
    if drawn and "init" not in manifest.settings.tune.recipe:
        yield f"Weights were initialised by the {manifest.settings.init} rule{f' ({own})' if own else ''}."
    if any(arm.init == "mup" for arm in arms) or (drawn and manifest.settings.init == "mup"):
        base = "the first rung's widths, or a base width that it names" if ladder else "its base width"
        yield (
            "Under that maximal update parametrisation (Yang et al. 2022), a model's initial weights and rates were "
            f"scaled from {base}. The rates given here are those at the base."
        )


def _training(manifest: Manifest, arms: list[Arm]) -> Iterator[str]:
    written = manifest.settings.train
    train = written if written.has_steps else written.model_copy(update={"steps": arms[0].steps})
    warmup = f" after {count(train.warmup, 'warm-up step')}" if train.warmup else ""
    if manifest.settings.tune.recipe.keys() & _WARMUPS:
        warmup = " after a tuned warm-up"
    falls = {
        "wsd": f"linearly in the last {100 * train.decay_fraction:g}%",
        "step": f"to a tenth at {listing(f'{100 * share:.3g}%' for share in sorted(train.milestones))}",
    }.get(train.schedule)
    falling = falls and f"a rate that was constant{warmup} and fell {falls} of the steps"
    decay = [f"weight decay {train.weight_decay:g}"] if train.weight_decay else []
    details = [
        f"the custom optimiser {train.optimizer}" if manifest.own_optimizer else _optimizer(train),
        falling or f"a {train.schedule} schedule{warmup}",
        *(decay or ([] if manifest.own_optimizer else ["no weight decay"])),
        *([f"the custom loss {train.loss}"] if train.loss else []),
        *([f"label smoothing {train.label_smoothing:g}"] if train.label_smoothing else []),
        *([f"gradients clipped to norm {train.clip:g}"] if train.clip else []),
        *([f"random {listing(_AUGMENTATIONS.get(name, name) for name in train.augment)}"] if train.augment else []),
    ]
    length = numbers.span((arm.steps for arm in arms), "step")
    length += f" ({train.epochs:g} {'epoch' if train.epochs == 1 else 'epochs'})" if train.epochs else ""
    counted = "active parameter" if any(arm.active_params for arm in arms) else "parameter"
    length += f" ({train.tokens_per_param:g} tokens per {counted})" if train.tokens_per_param else ""
    parts = f", as {train.accumulate:,} micro-batches," if train.accumulate > 1 else ""
    yield f"Each run took {length} of batch size {train.batch_size:,}{parts} in {train.dtype}, with {listing(details)}."
    if train.patience:
        yield f"A run stopped sooner after {count(train.patience, 'evaluation')} without a better validation score."
    is_tuned = bool(manifest.settings.tune.recipe.keys() - _WARMUPS)
    if varied := ["the rungs"] * bool(manifest.settings.ladder) + ["tuning"] * is_tuned:
        yield f"Those settings held except where {listing(varied, 'or')} varied them."
    yield f"We scored the {'weights that did best on validation' if train.select == 'best' else 'last weights'}."
    if train.loss or train.label_smoothing:
        yield "Validation and test losses are the task's plain loss, and not the one that was minimised."
    if own := manifest.data.own_metrics:
        named = listing(f"{name} ({'higher' if higher else 'lower'} is better)" for name, higher in own.items())
        yield f"We also measured the custom {'metrics' if len(own) > 1 else 'metric'} {named}, averaged over examples."


def _optimizer(train: TrainSettings) -> str:
    betas = f"betas {train.beta1:g}, {train.beta2:g}"
    return {
        "adamw": f"AdamW ({betas})",
        "adam": f"Adam ({betas})",
        "sgd": f"SGD (momentum {train.momentum:g})",
        "muon": f"Muon for the hidden matrices (other parameters: AdamW with Nesterov momentum, {betas})",
    }[train.optimizer]


def _tuning(results: Analysis, manifest: Manifest, arms: list[Arm]) -> Iterator[str]:
    settings = manifest.settings
    swapped = wording.seeds(cell for group in results.written for cell in results.stages(group)[0].cells)
    swap = f"the learning rate {settings.train.learning_rate:g}"
    if settings.tune.recipe.keys() & _WARMUPS and settings.train.has_steps and not settings.ladder:
        swap += f", after {count(settings.train.warmup, 'warm-up step')},"
    yield f"In the swap stage every arm trained at {swap} on {swapped}."
    selections = [cell.selection for group in results.written for cell in group.cells if cell.selection.ranking]
    planned = [trial for trial in arms[0].trials if not trial.spare]
    tried = [[score.trial for score in found.ranking] for found in selections] or [planned]
    if rates := sorted({trial.learning_rate for trials in tried for trial in trials}):
        varied = [f"{listing(ranges)} of {name}" for name, ranges in settings.tune.knobs.items()]
        for key, values in settings.tune.recipe.items():
            reached: list[Any] = [trial.recipe[key] for trials in tried for trial in trials if key in trial.recipe]
            values = [min(reached), max(reached)] if is_range(values) and reached else values
            varied.append(f"{key.removeprefix('train.')} {_spanned(values)}")
        yield (
            f"Every arm then had {numbers.span(map(len, tried), 'trial')}, with rates from "
            f"{numbers.setting(rates[0])} to {numbers.setting(rates[-1])}"
            f"{f' and varying {listing(varied)}' if varied else ''}, "
            f"on {count(len(settings.tune.seeds), 'other seed')}."
        )
        if settings.tune.from_rung_below and settings.ladder:
            yield "Each rung after the first started from the rates and recipes that won on the rung below."
        if settings.tune.extend:
            widens = settings.tune.revision > 1 and any(map(is_range, settings.tune.recipe.values()))
            what = "rate, or best value of a range," if widens else "rate"
            yield (
                f"While any arm's best {what} was on the grid's edge, all arms got the next one on that side, up to "
                f"{settings.tune.extend} beyond the grid."
            )
        if (most := max((found.seeds for found in selections), default=0)) > len(settings.tune.seeds):
            blocked = "finding" if settings.tune.revision > 1 else "win"
            yield (
                f"Where luck in tuning blocked a {blocked}, each arm's {LEADING_TRIALS} best trials got up to {most} "
                "seeds."
            )
        ties = ", with ties going to the lower loss," * (settings.tune.revision > 1 and results.metric.name != "loss")
        yield (
            "The trial with the fewest divergences and then the best mean validation "
            f"{numbers.metric_name(results.metric.name)}{ties} was trained on the "
            f"{'reported seeds' if settings.decision.settle_at else f'{swapped} of the swap stage'}."
        )
    else:
        yield "Nothing was tuned."
    if settings.ablations:
        yield f"The same was done under {count(len(settings.ablations), 'ablation')}: {listing(settings.ablations)}."


def _spanned(values: list[Any]) -> str:
    return f"from {values[0]:g} to {values[1]:g}" if is_range(values) else f"among {listing(map(str, values))}"


def _choices(results: Analysis) -> Iterator[str]:
    """Describe how `judge` chose among the settings of a user's table."""
    choices = [cell.choice for group in results.groups for cell in group.cells if cell.choice]
    for first in choices[:1]:
        yield (
            f"Each arm had {numbers.span((len(choice.tried) for choice in choices), 'setting')} of "
            f"{listing(first.settings[0].values)}. We report the one with the fewest divergences and then the "
            f"{'highest' if first.higher_is_better else 'lowest'} mean {first.column} over seeds"
            + ("." if first.is_held_out else ", which was not held out from the score and so biases it.")
        )


def _divergence(results: Analysis) -> Iterator[str]:
    if "training" in results.holds:
        reported = {row.id: row for group in results.groups for cell in group.cells for row in cell.rows.values()}
        yield (
            f"Of {count(len(reported), 'reported run')}, {sum(row.status == 'diverged' for row in reported.values())} "
            f"diverged, by ceasing to be finite or by ending above {DIVERGENCE_FACTOR} times the initial training "
            "loss; such runs enter every mean with the score of a constant predictor."
        )


def _statistics(results: Analysis) -> Iterator[str]:
    if all(group.is_faulty or not group.candidates for group in results.written) and not results.effects:
        return
    sequential = list(_sequential(results))
    level = "" if sequential else f"{numbers.level(results.alpha)} "
    family = ["model", *["rung"] * bool(results.written[0].arm.rung), *["stage"] * ("tuning" in results.holds)]
    yield (
        f"Differences in {wording.measure(results)} were paired by seed and given {level}Student's t intervals, "
        f"with Holm's correction within each {listing(family)}. "
        f"The margin was {wording.margin(results, results.written)}."
    )
    if any(found.test.unpaired for decision in results.decisions for found in decision.comparisons):
        yield "Arms that shared no seeds were compared by Welch's test."
    yield from sequential
    if results.split == "test" and "examples" in results.holds:
        unit = results.study.manifest.data.test_unit if results.study else "test examples"
        if wording.is_language(results) and unit == "test examples":
            unit = "contiguous blocks of test text"
        yield f"A second interval adds the variance from a paired jackknife over {unit}."
    yield from _rules(results)


def _rules(results: Analysis) -> Iterator[str]:
    """State what each finding needs. A limit on cost is stated only if it was set, and could be checked."""
    decision, cells = results.rules.decision, [cell for group in results.written for cell in group.cells]
    chances = ["seeds", *["test examples"] * (results.split == "test" and "examples" in results.holds)]
    chances += ["tuning"] * any(cell.tuning_variance is not None for cell in cells)
    yield (
        f"A candidate won if it led every baseline{' on the test split' * ('looks' in results.holds)} and lost if it "
        "trailed one, each by a mean of at least the margin. It tied if its difference from one was within the margin, "
        "and was otherwise no better if its lead over one was under the margin. Each claim had to hold by more "
        f"than luck in {listing(chances)} explains"
        + (", and none could rest on a setting at the edge of those tried." if "tuning" in chances else ".")
    )
    yield "It was less stable, and could not win, if it diverged more often than a baseline by Fisher's exact test."
    limits, costs = [], [cell.cost for cell in cells if cell.cost]
    is_timed = (costs or "costs" in results.holds) and not any(cell.arm.matches_time for cell in cells)
    if decision.max_time_ratio and is_timed:
        by_interval = " (by the whole interval)" * any(cost.rounds for cost in costs)
        limits.append(f"{decision.max_time_ratio:g} times a baseline's step time{by_interval}")
    if decision.max_memory_ratio and "costs" in results.holds:
        limits.append(f"{decision.max_memory_ratio:g} times a baseline's peak memory")
    if limits:
        yield f"It was too costly if it took more than {listing(limits, 'or')}."


def _looks(results: Analysis) -> Iterator[str]:
    yield wording.looks(results)
    if changed := dict.fromkeys(change for decision in results.decisions for change in decision.changes):
        which = "The" if all(decision.changes for decision in results.decisions) else "Some"
        yield f"{which} decisions are exploratory: since a look at the test set, {'; '.join(changed)}."


def _sequential(results: Analysis) -> Iterator[str]:
    designs = dict.fromkeys(group.stops for group in results.written)
    for stops in (stops for stops in designs if len(stops) > 1):
        levels = listing(f"{nominal_level(stops, seeds, results.alpha):.3g}" for seeds in stops)
        yield (
            f"Seeds followed a group-sequential design with Lan and DeMets's Pocock-type spending, at "
            f"{listing(map(str, stops))} seeds with the nominal levels {levels}, which the intervals have too."
        )
    cells = [found.cell for group in results.written for found in results.decisions_of(group) if found.stop]
    if cells and "looks" in results.holds:
        used = listing(f"{c.arm.name}{f' on {c.arm.rung}' * bool(c.arm.rung)} at {len(c.seeds)}" for c in cells)
        yield (
            f"A candidate stopped at the cap, or once more seeds were unlikely to change its finding ({used}), and "
            "baselines went on while any candidate did. No interim score was shown, and an estimate from an early stop "
            "is biased away from 0."
        )


def _speedups(results: Analysis) -> Iterator[str]:
    for ladder in [found for found in results.ladders if found.scaling.rungs][:1]:
        yield (
            "A compute speed-up is the training FLOPs that a baseline needs for a candidate's score, over those that "
            "the candidate used, by a power law with a floor through the baseline's rungs. "
            f"{ladder.scaling.transform.statement} Intervals cover the seeds and the curve. A trend is the slope of "
            "log speed-up against log FLOPs, with Holm's correction over a model's candidates and baselines. "
            f"{HOLDS_RULE} A candidate's finding over the ladder is that of its largest rung."
        )


def _machines(results: Analysis) -> Iterator[str]:
    if environments := results.environments:
        devices = listing(sorted({environment.device for environment in environments}))
        versions = sorted({f"{name} {version}" for found in environments for name, version in found.versions.items()})
        yield f"Training ran on {devices}" + (f" with {listing(versions)}." if versions else ".")
