"""Study folders that are run and tested through the store, with given scores in place of training."""

import json
import shutil
from dataclasses import replace

from actbench.report import render
from actbench.store import StudyFolder
from scripts.support.synthetic import look_at


def conduct(study, path, test=False):
    write(study, path, test)
    return report_of(path)


def write(study, path, test):
    """Write what `actbench run` would, in its order."""
    folder = StudyFolder(path)
    folder.check_usable()
    folder.write_manifest(study.manifest, path.parent)
    for run_id in study.runs.keys() - folder.run_ids():
        folder.write_run(study.runs[run_id])
    folder.write_profile(study.profile)
    if test:
        tested = look_at(replace(study, looks=(), tests={}))
        folder.add_look(tested.looks[0])
        for key, scores in tested.tests.items():
            if not folder.test(*key):
                folder.write_test(*key, scores, tested.test_examples(*key))


def report_of(path):
    return json.loads(render(StudyFolder(path).read(), "json"))


def standings(report):
    return {decision["standing"] for decision in report["decisions"]}


def keep_lines(path, lines):
    ledger = path / "looks.jsonl"
    if ledger.exists():
        ledger.write_bytes(b"".join(ledger.read_bytes().splitlines(keepends=True)[lines]))


def as_released(path):
    """Take out all that release 2af94a9 did not write."""
    looks = [json.loads(line) for line in (path / "looks.jsonl").read_text().splitlines()]
    for look in looks:
        del look["number"], look["config"], look["assumed"], look["elsewhere"]
        for arm in look["arms"]:
            del arm["grid"]
    (path / "looks.jsonl").write_text("".join(json.dumps(look) + "\n" for look in looks))
    manifest = json.loads((path / "study.json").read_text())
    del manifest["looks"]
    (path / "study.json").write_text(json.dumps(manifest))
    shutil.rmtree(path / "questions")
