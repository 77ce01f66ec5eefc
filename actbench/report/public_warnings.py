"""The warnings about a study's input that may leave the machine.

A warning is free text, and may quote a path or a cell. So it is shared only if it starts like one of the sentences
here, and then only that sentence is. Any other warning is counted, so that a reader knows to ask.
"""

import re
from collections.abc import Iterable, Mapping

WITHHELD = "[withheld]"
_COUNT = "Warnings that are withheld here, since they may quote the data or a path: "
_SENTENCES = (
    # The data
    "{} of the {} rows repeat a {} row. If they are duplicates, {} scores are too good.",
    "About {} of the {} text repeats {} of an earlier split, so its scores are too good.",
    "{} of the {} documents repeat one of an earlier split, so their scores are too good.",
    "{cell} is named as held-out data, but it is the only file, so most of it is trained on.",
    "{cell} looks like an identifier.",
    "{cell} has the value {cell} in the {} split, which after scaling is {cell} times as large as any in training. "
    "That row may decide the {} scores.",
    "{} of the {} characters, such as {cell}, are not in the training text, and are not scored.",
    "The tokenizer does not give the text back: it drops or rewrites some of it, which no model then has to predict. "
    "Its bits per byte are too low to compare with another tokenizer's.",
    "{cell} has 16 bits a channel, and its values reach only {cell} of 65,535. PSNR is measured against the whole "
    "range, so it will look high.",
    "{} looks like a copy of the target, and data.keep keeps it as an input.",
    "The test split has only {} of the groups in {}, which is too few to show much about other groups.",
    "Rows left out because they have no target: {}.",
    "{}: the official {} split is sealed as the test split.",
    "A run makes up to {} passes over the training text. With more than {}, the study also measures how each arm "
    "overfits, which says little about training on fresh text.",
    "An earlier version misread a few kinds of data, and {} is not here to be checked.",
    "Files left out because they are no picture of a class: {}.",
    "{} of the {} pictures were scaled and cropped about their centre to {} × {} pixels.",
    # The arms
    "train.patience={} can stop no run, since a run has only {} evaluations.",
    "{} is used outside its assumptions in {}: it normalises itself only in a plain stack of dense layers, without "
    "gates, skips or normalisation layers.",
    "{} draws random numbers when it is evaluated, as dropout that is left on does, which worsens its scores.",
    "{} normalises over each micro-batch of {} examples, so train.accumulate changes its results.",
    "{} was trained with {}, which is no arm, so every arm starts as a damaged model.",
    "The loss {} takes {} derivative of the model in its inputs, but {} is piecewise linear: its second derivative is "
    "0 wherever it exists.",
    "The loss {} takes {} derivative of the model in its inputs, but {}, which automatic differentiation leaves out.",
    "The ablation {} changes nothing: its runs are the study's own.",
    "The code of {} has changed since this folder's last runs, so those are not reused.",
    "The code of {} has changed since this folder imported it. The folder goes on with the earlier code.",
    "{} draws its initial parameters at random. Every site and seed starts from one such draw.",
    # A table of scores
    "Scores that are missing or not finite count as diverged runs, at {}: {}.",
    "Speed-ups need every run's training FLOPs in a flops column, so each rung has its findings only.",
    "Time speed-ups take the arms of a rung to have equal steps.",
    "Some arms{} have no step time, so their cost is not compared.",
    "The runs of {} differ in their {}, and their median is used.",
    "Only the rows where {} are judged: {} of {}.",
    "Parent runs, which only hold other runs, are left out: {}.",
    "The table has no state, and runs that stopped early are taken to have finished: {}.",
    "Some finished runs logged fewer steps than others, which could explain a difference: {}.",
    "These arms have no finished run, and so no finding: {}.",
    "The runs of one arm differ in more than their seed, and are averaged all the same.",
    "The arms differ in more than their activation, which could explain a difference between them.",
    "Runs are left out because a later one has their activation, setting and seed: {}.",
    "Runs of the chosen settings that have a validation score and no score served only to choose: {}.",
    "The score is taken to be better when {}, though its name suggests the opposite.",
    "By the names of their metrics, these tasks are taken to be better when {}: {}.",
    "Budgets match in {} only: {}.",
    "Budgets do not match, so the findings compare more than activations: {}.",
    "Seeds are missing, and are taken to be so for reasons unrelated to their scores: {}.",
    "Seeds are missing: {}. They may have been an arm's worst, so no finding in its favour is drawn.",
)
"""A plain slot is filled only with numbers, the study's own names and `_WORDS`. One for a `cell` is always withheld."""
_WORDS = (
    "a|the|of|in|and|or|more|at|to|than|has|lacks|fewer|times|all|so|on|namely|its|s|train|training|val|validation|"
    "test|Column|column|Input|input|characters|tokens|second|corner|jump|z|g|u|time|FLOPs|steps|parameters|seeds|"
    "higher|lower"
)
_HARMLESS = re.compile(rf"(?:\b(?:{_WORDS})\b|\de[-+]\d|[-\d\s.,;%=()'\[\]]|withheld)*+")
# A last full stop is that of the sentence, and not a decimal point.
_PATTERNS = [
    re.compile(re.escape(text).replace(r"\{\}", "(.*?)").replace(r"\{cell\}", ".*?") + "(?= |$)") for text in _SENTENCES
]


def public_warnings(warnings: Iterable[str], names: Mapping[str, str]) -> tuple[str, ...]:
    """Return what may be said of the warnings. `names` has each name that they may use, with its public spelling."""
    known = "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True))) or "(?!)"
    name = re.compile(rf"(?<!\w)(?:{known})(?!\w)")

    def filled(slot: str) -> str:
        return name.sub(lambda found: names[found[0]], slot) if _HARMLESS.fullmatch(name.sub("", slot)) else WITHHELD

    said, withheld = [], 0
    for warning in warnings:
        matches = ((text, pattern.match(warning)) for text, pattern in zip(_SENTENCES, _PATTERNS, strict=True))
        shared = (text.format(*map(filled, match.groups()), cell=WITHHELD) for text, match in matches if match)
        if found := next(shared, None):
            said.append(found)
        else:
            earlier = re.fullmatch(rf"{re.escape(_COUNT)}(\d+)\.", warning)
            withheld += int(earlier[1]) if earlier else 1
    return *said, *[f"{_COUNT}{withheld}."] * bool(withheld)
