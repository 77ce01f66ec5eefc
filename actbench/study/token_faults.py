"""Tells whether a study of an earlier release had other tokens, or another pretrained model, than it would have today.

Each function returns a clause that follows "An earlier version of actbench", or None if the study is sound. A study's
folder cannot show either fault, so its data and its config.json are read again. What is not there cannot be cleared.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from actbench.data import load_dataset
from actbench.errors import InputError
from actbench.models.pretrained import read_config
from actbench.records import Arm, Manifest
from actbench.resolve import resolve_arm
from actbench.specs import parse_spec
from actbench.study.sweep import variants

_MISREAD = "the tokens (their padding, their integer type, special tokens or the cuts in long documents)"


def misread_tokens(manifest: Manifest, roots: Sequence[Path]) -> str | None:
    """Say what went wrong with the tokens of a study, whose config's paths start from one of the `roots`."""
    stored, is_read = (manifest.data.fingerprint, manifest.data.test_fingerprint), False
    for root in dict.fromkeys(roots):
        with contextlib.suppress(InputError):
            dataset, is_read = load_dataset(manifest.settings.data, root), True
            if (dataset.training.fingerprint, dataset.test_fingerprint) == stored:
                return None
    if is_read:
        return f"misread {_MISREAD}, unless the data has changed since"
    return f"may have misread {_MISREAD}, since the data is now refused or is not here to be checked"


def misread_checkpoint(manifest: Manifest, arm: Arm, roots: Sequence[Path]) -> str | None:
    """Say what went wrong with an arm that started from pretrained weights."""
    changes = next(each for each in variants(manifest.settings) if (each.name, each.rung) == arm.group_key[:2])
    name = {**parse_spec(arm.model).kwargs, **changes.model_changes}.get("pretrained")
    for root in dict.fromkeys(roots):
        with contextlib.suppress(InputError):
            config = read_config(str(name), root)
            config.check_context(arm.in_shape[0])
            if arm.baseline and not manifest.settings.baselines and not _is_same(arm.activation, config.gate):
                return f"took a damaged model for the baseline, since the weights were trained with {config.gate}"
            return None
    return "may have ignored a key of the weights' config.json, which is now refused or is not here to be checked"


def _is_same(spelling: str, gate: str) -> bool:
    with contextlib.suppress(InputError):  # A plugin's activation has no definition here, and is no checkpoint's gate.
        return resolve_arm(spelling).identity == resolve_arm(gate).identity
    return False
