"""Marks the arms of a released study whose runs a fault, since corrected, made wrong. Such arms give no finding.

Each fault is one function in `FAULTS`, which reads only what the folder shows. None runs the user's code, so a function
says "may have" where only that code could tell. Planning a config in the folder knows exactly: it gives wrong runs new
IDs and leaves right ones theirs. The plan that it writes has today's format, and so no marks.

Release 0.1.0 scored batch normalisation with running statistics, rounded coordinates in bfloat16, decayed some gains
and biases of a user's model, and misread some data files. Both releases reused runs after the inputs of a callback had
changed, and left some operations out of a user's FLOPs. Release 0.2.0 took matched times from a stalled timing, gave
Muon fused matrices whole and no stacked experts, trained on padding and wrapped tokens, tokenised special tokens and
long documents wrongly, and could misread a pretrained model or take a damaged one for the baseline.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from actbench.config.defaults import FROZEN, default_arguments
from actbench.config.section import flattened
from actbench.errors import InputError
from actbench.records import FORMAT_VERSION, Arm, Manifest
from actbench.specs import parse_spec

_WITHOUT = {
    "batch statistics": "scored batch normalisation with running statistics that lag behind the weights",
    "coordinates": "rounded the inputs to bfloat16, which blurs or merges neighbouring coordinates",
    "decay by role": "applied weight decay to gains or biases with several axes",
    "separate projections": "let Muon update a fused matrix, such as that of Q, K and V, as one matrix",
    "routed matrices": "kept Muon from the matrices of a mixture of experts",
}
"""What a release did to the runs that get each of today's treatments."""
_KEPT_RUNS = re.compile(r"The runs of (.*) by an earlier version (.*)\. They are kept\. To correct them, .*")
_KEPT_READING = re.compile(r"An earlier version (misread .*), and these runs keep its reading\. .*")
"""The warnings by which release 0.2.0 noted that it had continued a study with the faults of release 0.1.0."""
_COULD_BE_MISREAD = re.compile(r"tfds:.*|.*\.([ct]sv(\.\w+)?|parquet|npz|png)", re.IGNORECASE)
_MOST_COORDINATES = 16
_IMPORTED = re.compile(r"^\s*(?:from|import)\s+\.*(\w+)", re.MULTILINE)
_CALLBACK = re.compile(r"\b(pure_callback|io_callback|buffer_callback|ffi_call|call_tf)\b")
_UNCOUNTED = re.compile(
    r"\b(ragged_dot\w*|\w*fft\w*|dct\w*|pallas\w*|sparse\.\w+|scaled_(dot|matmul)\w*|linalg(?!\.(\w*norm|matmul)\b))\b"
)


def without(treatments: Sequence[str]) -> str:
    """Say what a release did to a run that needed these treatments, as a clause that follows its subject."""
    return " and ".join(_WITHOUT[treatment] for treatment in treatments)


@dataclass
class StoredStudy:
    """What a folder of a released format shows of its study.

    Attributes:
        manifest: What `migrate.manifest` made of study.json.
        content: The content of study.json as it was written.
        path: The folder.
        roots: The folders that the config's paths may start from.
        script: The name of the config's file, if the folder has noted it.
        weights: Returns the stored weights of one of an arm's runs by name, or nothing if the folder has none.
        bent: The arms whose matched steps the profile contradicts.
    """

    manifest: Manifest
    content: Mapping[str, Any]
    path: Path
    roots: Sequence[Path]
    script: str | None
    weights: Callable[[Arm], Mapping[str, np.ndarray]]
    bent: Sequence[Arm] = ()

    @property
    def format(self) -> int:
        return int(self.content["format"])

    def values(self, arm: Arm, key: str) -> list[Any]:
        """Return the values of a dotted key in the arm's runs, under its rung, its ablation and the tuned recipe."""
        settings = self.manifest.settings
        rung, ablation = settings.ladder.get(arm.rung or "", {}), settings.ablations.get(arm.ablation or "", {})
        written = (self._settings | flattened(rung) | flattened(ablation)).get(key)
        return [trial.recipe.get(key, written) for trial in (arm.swap, *arm.trials)]

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        return self.manifest.settings.dotted()

    def has_own_model(self, arm: Arm) -> bool:
        """Whether the arm's model is a user's, which may have a built-in's name."""
        name = parse_spec(arm.model).name
        is_hidden = arm.forward and re.search(rf"^\s*(def|class) {name}\b", self.code or "", re.MULTILINE)
        return bool(is_hidden) or not default_arguments(FROZEN, name)

    @functools.cached_property
    def code(self) -> str | None:
        """The text of the config, its plugins and the modules beside them that they import. None if none is found."""
        names = [*self.manifest.settings.plugins, *filter(None, [self.script])]
        files = [root / Path(name).expanduser() for name in names for root in self.roots]
        texts: dict[Path, str] = {}
        for file in files:
            with contextlib.suppress(OSError):
                if file not in texts:
                    texts[file] = file.read_text(errors="replace")
                    for module in _IMPORTED.findall(texts[file]):
                        files += [file.with_name(f"{module}.py"), *sorted(file.with_name(module).glob("*.py"))]
        return "\n".join(texts.values()) if texts else None

    @functools.cached_property
    def kept_misreading(self) -> str | None:
        """What release 0.2.0 noted if it went on with data as release 0.1.0 had misread it."""
        return next((match[1] for match in map(_KEPT_READING.fullmatch, self.manifest.warnings) if match), None)

    @property
    def is_unchecked(self) -> bool:
        """Whether release 0.2.0 never planned the study. It checked each for the faults of release 0.1.0."""
        return not (self.content["data"].get("mended") or self.kept_misreading)

    @property
    def could_be_misread(self) -> bool:
        return self.is_unchecked and bool(_COULD_BE_MISREAD.fullmatch(self.manifest.settings.data.source))

    @functools.cached_property
    def reads_the_same(self) -> bool | None:
        """Whether today's reader gives the arrays that the study was trained on. None if the data cannot be found."""
        from actbench.data.loading import load_dataset  # Only these old folders make a report read its data.

        data, summary = self.manifest.settings.data, self.manifest.data
        root = next((root for root in self.roots if (root / Path(data.source).expanduser()).is_file()), None)
        try:
            dataset = load_dataset(data, root or self.roots[0])
        except InputError:
            return False if root else None  # Today's reader refuses some data that the old one misread.
        return (dataset.training.fingerprint, dataset.test_fingerprint) == (
            summary.fingerprint,
            summary.test_fingerprint,
        )

    @functools.cached_property
    def token_fault(self) -> str | None:
        """What went wrong with the study's tokens. Text that was read as bytes was always right, and is not read."""
        data = self.manifest.settings.data
        if not self.manifest.data.tokens:
            return None
        places = [place for root in self.roots if (place := root / Path(data.source).expanduser()).exists()]
        files = itertools.chain([Path(data.source)], *(place.rglob("*") for place in places))
        is_text = data.tokenizer == "bytes" or (not data.tokenizer and (places or Path(data.source).suffix))
        if is_text and not any(file.suffix in (".bin", ".npy") for file in files):
            return None
        from actbench.study.token_faults import misread_tokens

        return misread_tokens(self.manifest, self.roots)


def marked(stored: StoredStudy) -> Manifest:
    """Return the manifest with `Arm.fault` set on the arms whose runs a release got wrong, or may have."""
    found = stored.manifest
    if stored.format == FORMAT_VERSION:
        return found
    warnings = [text for text in found.warnings if not (_KEPT_RUNS.fullmatch(text) or _KEPT_READING.fullmatch(text))]
    if stored.could_be_misread and stored.reads_the_same is None:
        warnings.append(
            f"An earlier version misread a few kinds of data, and {found.settings.data.source} is not here to be "
            "checked. Run the study's config once, which trains again only if the data was misread."
        )

    def fault(arm: Arm) -> str | None:
        return " and ".join(filter(None, (test(stored, arm) for test in FAULTS))) or None

    arms = tuple(arm.model_copy(update={"fault": fault(arm)}) for arm in found.arms)
    return found.model_copy(update={"arms": arms, "warnings": tuple(warnings)})


def _misread_data(stored: StoredStudy, arm: Arm) -> str | None:
    if stored.could_be_misread and stored.reads_the_same is False:
        return f"misread {stored.manifest.settings.data.source}, unless that data has changed since"
    return stored.kept_misreading


def _first_release(stored: StoredStudy, arm: Arm) -> str | None:
    """The faults of training in release 0.1.0, as release 0.2.0 noted them or else as the folder points to them."""
    if stored.is_unchecked:
        return " and ".join(_untreated(stored, arm))
    models = {each.model for each in stored.manifest.arms if each.model_index == arm.model_index}
    kept = filter(None, map(_KEPT_RUNS.fullmatch, stored.manifest.warnings))
    return next((match[2] for match in kept if match[1] in models), None)


def _untreated(stored: StoredStudy, arm: Arm) -> Iterator[str]:
    """Yield the faults of training that the arm's settings and the names of its weights point to."""
    found, weights = stored.manifest, stored.weights(arm)
    changes = flattened(found.settings.ablations.get(arm.ablation or "", {}))
    train = found.settings.train.dotted() | changes
    model, names = parse_spec(arm.model), {name: re.split("[/.]", name)[-1] for name in weights}
    defaults = default_arguments(FROZEN, model.name)
    arguments = {**defaults, **dict(zip(defaults, model.args, strict=False)), **model.kwargs}
    norm = changes.get("models.norm", changes.get("model.norm", arguments.get("norm")))
    if {"mean", "var"} <= set(names.values()) or (not weights and norm == "batch"):
        yield _WITHOUT["batch statistics"]
    has_few_columns = found.data.task != "language" and len(arm.in_shape) == 1 and arm.in_shape[0] <= _MOST_COORDINATES
    if train["train.dtype"] == "bfloat16" and has_few_columns:
        yield "may have " * (found.data.task != "field") + _WITHOUT["coordinates"]
    if train["train.weight_decay"] and not train["train.decay_all"] and (found.settings.plugins or not defaults):
        known = ("kernel", "embedding", "scale", "bias")
        unknown = [name for name, last in names.items() if weights[name].ndim > 1 and last not in known]
        if any("knobs" not in name for name in unknown) or not (weights or defaults):
            yield f"may have {_WITHOUT['decay by role']}"


def _muon(stored: StoredStudy, arm: Arm) -> str | None:
    is_plugin = stored.manifest.own_optimizer and stored.manifest.settings.train.optimizer == "muon"
    if is_plugin or "muon" not in stored.values(arm, "train.optimizer"):
        return None
    if stored.has_own_model(arm):
        return f"may have {_WITHOUT['separate projections']}, or {_WITHOUT['routed matrices']}"
    return _WITHOUT["separate projections"] if parse_spec(arm.model).name in ("transformer", "vit") else None


def _miscounted_flops(stored: StoredStudy, arm: Arm) -> str | None:
    """FLOPs decide a ladder's speed-ups, and the width or the steps of an arm that they had to match."""
    match, adjust = (stored.values(arm, key)[0] for key in ("budget.match", "budget.adjust"))
    is_matched = match == "flops" or (match, adjust) == ("params", "steps")
    group = stored.manifest.groups()[arm.group_key]
    differ = len({(each.width, each.steps, each.flops) for each in group}) > 1
    is_own = stored.has_own_model(arm) or stored.values(arm, "train.loss")[0]
    if not (is_own and (arm.rung or (is_matched and differ))):
        return None
    if stored.code is None:  # Then only a stack of matrices hints at a mixture of experts.
        is_likely = any(array.ndim == 3 for name, array in stored.weights(arm).items() if "kernel" not in name)
    else:
        is_likely = bool(_UNCOUNTED.search(stored.code) or _CALLBACK.search(stored.code))
    return "may have left a ragged product, an FFT or the like out of the FLOPs" if is_likely else None


def _unchecked_callback(stored: StoredStudy, arm: Arm) -> str | None:
    is_own = arm.swap.signature if stored.format > 1 else stored.manifest.settings.plugins
    if is_own and _CALLBACK.search(stored.code or ""):
        return "may have reused runs after something that a callback reads had changed"
    return None


def _misread_checkpoint(stored: StoredStudy, arm: Arm) -> str | None:
    if arm.init != "pretrained":
        return None
    from actbench.study.token_faults import misread_checkpoint

    return misread_checkpoint(stored.manifest, arm, stored.roots)


def _bent_steps(stored: StoredStudy, arm: Arm) -> str | None:
    return "matched time by a timing that the study's profile does not bear out" if arm in stored.bent else None


FAULTS: tuple[Callable[[StoredStudy, Arm], str | None], ...] = (
    _misread_data,
    lambda stored, _: stored.token_fault,
    _misread_checkpoint,
    _first_release,
    _muon,
    _miscounted_flops,
    _unchecked_callback,
    _bent_steps,
)
"""Each returns what a release did to an arm's runs, as a clause that follows "An earlier version", or nothing."""
