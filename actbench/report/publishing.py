"""A copy of a finished study that is fit to commit or to attach to a paper."""

import re
from collections.abc import Iterator
from pathlib import Path

from actbench.analysis.jackknife import by_passage
from actbench.analysis.state import StudyState
from actbench.config.settings import ClusterSettings
from actbench.errors import InputError
from actbench.records import Manifest, Study
from actbench.report import numbers, render
from actbench.store import StudyFolder, write_bytes, writing_to

_QUOTED_PATH = re.compile(r"""(?<=['"])[~/][^'"]*(?=['"])""")


def publish(source: Path, out: Path) -> str:
    """Write the copy, and return a message for the user. The copy has the whole ledger and the same findings."""
    folder, copy = StudyFolder(source), StudyFolder(out)
    study = folder.read()
    if not StudyState(study).progress.complete or study.damaged:
        raise InputError(f"{source} is incomplete, as `actbench status` shows. Run its config to the end first.")
    if copy.path.exists() and (copy.path.is_file() or any(copy.path.iterdir())):
        raise InputError(f"{out} is not empty. Delete it, or choose another folder.")
    # A crash is never scored, and its message may hold a path.
    records = [run for name in sorted(folder.run_ids()) if (run := folder.run(name)) and run.status != "crashed"]
    for record in records:
        copy.write_run(record)
    for (fingerprint, run_id), test in study.tests.items():
        examples = study.manifest.metric_definition.needed(study.test_examples(fingerprint, run_id))
        if examples and study.manifest.data.task == "language" and "count" in examples and "block" not in examples:
            examples = by_passage(examples)
        copy.write_test(fingerprint, run_id, test, examples or {})
    if study.profile:
        copy.write_profile(study.profile)
    folder.copy_design(copy, _without_paths(study.manifest))  # This is last, so that half a copy is no study.
    with writing_to(copy.path):
        write_bytes(copy.path / "report.md", render(copy.read(), "md").encode())
    return "".join([f"Wrote {numbers.count(len(records), 'run')} to {out}\n", *_kept_paths(study)])


def _kept_paths(study: Study) -> Iterator[str]:
    """Warn of each path in a model's name. That name is part of the ledger, which is copied as it is."""
    models = [arm.model for arm in study.manifest.arms] + [arm.model for look in study.looks for arm in look.arms]
    for path in dict.fromkeys(path for model in models for path in _QUOTED_PATH.findall(model)):
        yield f"Warning: the copy names {path}, because that path is part of a model's name.\n"


def _without_paths(manifest: Manifest) -> Manifest:
    """Reduce each file's path to its name, and drop the cluster's addresses and accounts."""
    settings = manifest.settings
    source, folder = settings.data.source, settings.data.tfds_dir
    files = [source] if settings.data.names_file else _QUOTED_PATH.findall(source)
    tokenizer = settings.data.tokenizer
    is_local = tokenizer and (tokenizer.startswith(("/", "~", ".")) or tokenizer.endswith(".json"))
    paths = [*settings.plugins, *files, *filter(None, [folder, tokenizer if is_local else None])]

    def shorten(text: str) -> str:
        for path in sorted(paths, key=len, reverse=True):
            text = text.replace(path, Path(path).name or path)
        return text

    data = settings.data.model_copy(
        update={"source": shorten(source), "tfds_dir": None, "tokenizer": tokenizer and shorten(tokenizer)}
    )
    changes = {
        "data": data,
        "plugins": tuple(map(shorten, settings.plugins)),
        "cluster": ClusterSettings.model_validate({}),
    }
    return manifest.model_copy(
        update={
            "settings": settings.model_copy(update=changes),
            "data": manifest.data.model_copy(update={"source": shorten(manifest.data.source)}),
            "warnings": tuple(map(shorten, manifest.warnings)),
        }
    )
