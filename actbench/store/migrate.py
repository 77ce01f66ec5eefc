"""Reads study folders of formats 1 and 2. No other module knows how they differ from today's format.

Everything here converts in memory, so reporting on an old folder writes nothing. Running a config in one adds
defaults.json and specs.json and then replaces study.json. Each of those writes is atomic, so a kill does no harm.

Format 1 is that of release 0.1.0, and format 2 that of release 0.2.0. Both ran under the frozen defaults. Release 0.1.0
had faults that made some runs wrong, and `with_faults` marks the arms that hold such runs.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from actbench.config.defaults import FROZEN, KEYS, default_arguments, departures
from actbench.config.settings import flattened
from actbench.errors import InputError
from actbench.records import FORMAT_VERSION, Arm, Computation, Look, Manifest, Shape
from actbench.specs import parse_spec

_FAULTS = {
    "batch statistics": "scored batch normalisation with running statistics that lag behind the weights",
    "coordinates": "rounded the inputs to bfloat16, which blurs or merges neighbouring coordinates",
    "decay by role": "applied weight decay to gains or biases with several axes",
}
"""What release 0.1.0 did to the runs that get each of today's treatments."""
_KEPT_RUNS = re.compile(r"The runs of (.*) by an earlier version (.*)\. They are kept\. To correct them, .*")
_KEPT_READING = re.compile(r"An earlier version (misread .*), and these runs keep its reading\. .*")
"""The warnings by which release 0.2.0 noted that it had continued a study with such faults."""
_COULD_BE_MISREAD = re.compile(r"tfds:.*|.*\.([ct]sv(\.\w+)?|parquet|npz|png)", re.IGNORECASE)
_MOST_COORDINATES = 16


def manifest(stored: Mapping[str, Any]) -> Manifest:
    """Return the manifest in the content of a study.json of any format up to today's."""
    found = Manifest.model_validate(stored)
    if found.format == FORMAT_VERSION:
        return found
    # Format 1 has an arm's name only for a formula, and keeps it there.
    arms = [
        arm.model_copy(update={"given_name": arm.given_name or (arm.formula and arm.formula.name)})
        for arm in found.arms
    ]
    given = tuple(key for key, value in departures(found.settings.dotted()).items() if key in KEYS)
    return found.model_copy(update={"format": FORMAT_VERSION, "arms": tuple(arms), "given": given})


def origin(stored: Any) -> dict[str, Any]:
    """Return the content of origin.json as a dictionary. Format 1 has only the list of places."""
    return stored if isinstance(stored, dict) else {"places": stored}


def computations(folder: Path, stored: Mapping[str, Any]) -> Iterator[tuple[str, Computation]]:
    """Yield each key of which format 2 noted what it stands for, in programs.json and in study.json.

    Losing those notes can cost retraining, but serves no stale run, because each record has its own signature.
    """
    notes = list(stored.get("key_uses", ()))
    with contextlib.suppress(OSError, ValueError, TypeError):
        notes += json.loads((folder / "programs.json").read_bytes())
    for note in notes:
        with contextlib.suppress(KeyError, TypeError):
            digests = note["spec"], note["source_key"], note["behaviour"]
            yield note["key"], Computation(*digests, tuple(note["mends"]), note["tracer"])


def fault_without(treatments: Sequence[str]) -> str:
    """Say what release 0.1.0 did to a run that needed these treatments, as a clause that follows its subject."""
    return " and ".join(_FAULTS[treatment] for treatment in treatments)


def has_other_code(before: Arm, params: int, new: Shape | None) -> bool:
    """Whether the size or the curve shows that a user's code has changed, which is all that format 1 knows of it."""
    if before.swap.signature:
        return False
    old = before.shape
    if before.params != params or not (old and new and old.z == new.z):
        return before.params != params
    was, is_now = (np.array([*shape.value, *shape.slope], float) for shape in (old, new))
    return not np.allclose(was, is_now, rtol=1e-3, atol=1e-5, equal_nan=True)


def look(found: Look, number: int, copies: Sequence[Look], stored: Mapping[str, Any]) -> Look:
    """Complete a line of the ledger. A look of format 1 recorded no settings, so it gets those of the study.json.

    The look's copy under `questions/` keeps them once study.json is replaced. If both are lost, it stays without.
    """
    if found.config is not None:
        return found
    for copy in copies:
        if copy.assumed and (copy.key, copy.time) == (found.key, found.time):
            return copy
    found = found.model_copy(update={"number": number})
    with contextlib.suppress(ValueError):
        if stored and "looks" not in stored:
            return found.model_copy(update={"assumed": True}).frozen(manifest(stored))
    return found


def with_faults(
    found: Manifest,
    stored: Mapping[str, Any],
    weights: Callable[[Arm], Mapping[str, np.ndarray]],
    roots: Sequence[Path],
) -> Manifest:
    """Return the manifest with `Arm.fault` set on the arms whose runs release 0.1.0 got wrong, or may have.

    It runs none of the user's code, so it errs on the side of caution. Planning a config in the folder knows exactly
    which runs are wrong, from `RunSpec.treatments` and the data's fingerprint, and trains only those again.

    Args:
        found: What `manifest` made of study.json.
        stored: The content of study.json.
        weights: Returns the stored weights of one of an arm's runs by name, or nothing if the folder has none.
        roots: The folders that the config's paths may start from.
    """
    if int(stored["format"]) == FORMAT_VERSION:
        return found
    kept = {match[1]: match[2] for match in map(_KEPT_RUNS.fullmatch, found.warnings) if match}
    models = {arm.model_index: kept[arm.model] for arm in found.arms if arm.model in kept}
    misread = next((match[1] for match in map(_KEPT_READING.fullmatch, found.warnings) if match), None)
    warnings = [text for text in found.warnings if not (_KEPT_RUNS.fullmatch(text) or _KEPT_READING.fullmatch(text))]
    # Release 0.2.0 checked every study that it planned, and noted the faults that it kept in its warnings.
    is_unchecked = not (stored["data"].get("mended") or misread)
    if is_unchecked and _COULD_BE_MISREAD.fullmatch(source := found.settings.data.source):
        if (is_same := _reads_the_same(found, roots)) is None:
            warnings.append(
                f"Release 0.1.0 misread a few kinds of data, and {source} is not here to be checked. "
                "Run the study's config once, which trains again only if the data was misread."
            )
        elif not is_same:
            misread = f"misread {source}, unless that data has changed since"

    def fault(arm: Arm) -> str | None:
        faults = [misread, models.get(arm.model_index), *(_faults(found, arm, weights(arm)) if is_unchecked else ())]
        return " and ".join(filter(None, faults)) or None

    arms = tuple(arm.model_copy(update={"fault": fault(arm)}) for arm in found.arms)
    return found.model_copy(update={"arms": arms, "warnings": tuple(warnings)})


def _reads_the_same(found: Manifest, roots: Sequence[Path]) -> bool | None:
    """Whether today's reader gives the arrays that the study was trained on. None if the data cannot be found."""
    from actbench.data.loading import load_dataset  # Only these old folders make a report read its data.

    data = found.settings.data
    root = next((root for root in roots if (root / Path(data.source).expanduser()).is_file()), None)
    try:
        dataset = load_dataset(data, root or roots[0])
    except InputError:
        return False if root else None  # Today's reader refuses some data that the old one misread.
    return (dataset.training.fingerprint, dataset.test_fingerprint) == (
        found.data.fingerprint,
        found.data.test_fingerprint,
    )


def _faults(found: Manifest, arm: Arm, weights: Mapping[str, np.ndarray]) -> Iterator[str]:
    """Yield the faults of training that the arm's settings and the names of its weights point to."""
    changes = flattened(found.settings.ablations.get(arm.ablation or "", {}))
    train = found.settings.train.dotted() | changes
    model, names = parse_spec(arm.model), {name: re.split("[/.]", name)[-1] for name in weights}
    defaults = default_arguments(FROZEN, model.name)
    arguments = {**defaults, **dict(zip(defaults, model.args, strict=False)), **model.kwargs}
    norm = changes.get("models.norm", changes.get("model.norm", arguments.get("norm")))
    if {"mean", "var"} <= set(names.values()) or (not weights and norm == "batch"):
        yield _FAULTS["batch statistics"]
    has_few_columns = found.data.task != "language" and len(arm.in_shape) == 1 and arm.in_shape[0] <= _MOST_COORDINATES
    if train["train.dtype"] == "bfloat16" and has_few_columns:
        yield "may have " * (found.data.task != "field") + _FAULTS["coordinates"]
    if train["train.weight_decay"] and not train["train.decay_all"] and (found.settings.plugins or not defaults):
        known = ("kernel", "embedding", "scale", "bias")
        unknown = [name for name, last in names.items() if weights[name].ndim > 1 and last not in known]
        if any("knobs" not in name for name in unknown) or not (weights or defaults):
            yield f"may have {_FAULTS['decay by role']}"


def tree_folder(checkpoint: Path) -> Path:
    """Return the folder of a checkpoint that holds its arrays. One layout of format 1 has a subfolder for them."""
    return checkpoint / "default" if (checkpoint / "default").is_dir() else checkpoint


def finish_merge(checkpoint: Path, database: Callable[[Path], Any]) -> None:
    """Complete a checkpoint of format 1 in a folder with a name like `lr[0.1]`, where Orbax skipped its last step."""
    import tensorstore

    root = tree_folder(checkpoint)
    if not (root / "manifest.ocdbt").exists():
        written, merged = database(root / "ocdbt.process_0"), database(root)
        with tensorstore.Transaction(atomic=True) as transaction:
            for key in written.list().result():
                merged.with_transaction(transaction)[key] = written[key]


Arrays = dict[tuple[str, ...], np.ndarray]
_FIELDS = (
    *("params", "model_state", "opt_state", "learning_rate", "augment_key"),
    *(
        f"statistics/{name}"
        for name in ("good_steps", "max_grad_norm", "spikes", "first_loss", "running_loss", "loss_sum")
    ),
    *(f"history/{name}" for name in ("steps", "n_val", "train_loss", "val", "knobs", "initial_loss", "diverged_step")),
    *("history/selected", "history/weights/params", "history/weights/state"),
)
"""The parts of today's named checkpoint, in the order in which format 1 stored them without names."""


def is_unnamed(checkpointer: Any, path: Path) -> bool:
    """Whether the checkpoint has format 1, whose arrays have no names."""
    return tree_folder(path) != path or "bytes" in checkpointer.metadata(path).item_metadata.tree


def named_arrays(checkpointer: Any, path: Path, like: Arrays, leaves: Sequence[Any]) -> Arrays:
    """Read a checkpoint of format 1 as today's named arrays.

    Such a checkpoint is a list of arrays, either joined into one array of bytes or numbered. The parameters are one
    vector for each run, with the decayed arrays first, and so is each of the optimiser's moments.

    Args:
        checkpointer: An Orbax checkpointer with the standard handler.
        path: The checkpoint's folder.
        like: Arrays with the wanted shapes and types, by their path in today's checkpoint, in the order of its tree.
            Those of the state have a first axis with one entry for each run.
        leaves: The model's arrays in the order of its graph, each with `path`, `shape`, `trained` and `is_knob`.
    """
    root = tree_folder(path)
    groups = list(_stored_groups({"/".join(names): names for names in like}, leaves))
    sizes = [sum(like[names].size for names in group) for group in groups]
    types, lanes = [like[group[0]].dtype for group in groups], len(like[("learning_rate",)])
    if root == path:
        *ends, total = itertools.accumulate(size * dtype.itemsize for size, dtype in zip(sizes, types, strict=True))
        packed = checkpointer.restore(path, {"bytes": np.empty(total, np.uint8)})["bytes"]
        stored = [piece.copy().view(dtype) for piece, dtype in zip(np.split(packed, ends), types, strict=True)]
    else:
        shapes = [
            like[g[0]].shape if len(g) == 1 else (lanes, size // lanes) for g, size in zip(groups, sizes, strict=True)
        ]
        template = {str(number): np.empty(*each) for number, each in enumerate(zip(shapes, types, strict=True))}
        saved = checkpointer.restore(root, template)
        stored = [np.array(saved[name]) for name in template]
    found: Arrays = {}
    for group, array in zip(groups, stored, strict=True):
        rows = lanes if len(group) > 1 else 1
        *ends, _ = itertools.accumulate(like[names].size // rows for names in group)
        pieces = np.split(array.reshape(rows, -1), ends, axis=1)
        found |= {names: piece.reshape(like[names].shape) for names, piece in zip(group, pieces, strict=True)}
    return found


def _stored_groups(paths: Mapping[str, tuple[str, ...]], leaves: Sequence[Any]) -> Iterator[list[tuple[str, ...]]]:
    """Yield, for each array of a format 1 checkpoint in order, the paths of the named arrays that it holds."""

    def is_decayed(leaf: Any) -> bool:
        return len(leaf.shape) > 1 and not leaf.is_knob and re.split("[/.]", leaf.path)[-1] not in ("bias", "scale")

    trained = [leaf.path for leaf in sorted(leaves, key=lambda leaf: not is_decayed(leaf)) if leaf.trained]
    for field in _FIELDS:
        if field in ("model_state", "history/weights/state"):
            yield from ([paths[f"{field}/{leaf.path}"]] for leaf in leaves if not leaf.trained)
            continue
        own = [path for path in paths if f"{path}/".startswith(f"{field}/")]
        holders = {path.removesuffix(trained[0]) for path in own if path.endswith(f"/{trained[0]}")}
        holders = {holder for holder in holders if all(holder + name in paths for name in trained)}
        for path in own:
            if (holder := next((holder for holder in holders if path.startswith(holder)), None)) is None:
                yield [paths[path]]
            elif path == holder + trained[0]:
                yield [paths[holder + name] for name in trained]
