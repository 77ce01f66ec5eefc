import json
from dataclasses import replace

import pytest

import actbench
from actbench import InputError
from actbench.report.publishing import publish
from actbench.store import StudyFolder
from scripts.support.synthetic import make_study, save, without
from tests.report.studies import NEAR, PLAIN, RELU, WINNER


def figures(folder):
    report = json.loads(actbench.load(folder).report("json"))
    return {key: report[key] for key in ("runs", "arms", "comparisons", "test_looks")}


def test_the_copy_gives_the_same_figures_and_counts_earlier_looks(tmp_path):
    study = make_study(RELU, WINNER, tested=True, earlier=make_study(RELU, NEAR, tested=True))
    publish(save(study, tmp_path / "study"), tmp_path / "copy")
    found = figures(tmp_path / "copy")
    assert found == figures(tmp_path / "study")
    assert found["test_looks"] == 2
    assert any(row["joint_low"] is not None for row in found["comparisons"])


@pytest.mark.parametrize(
    ("source", "kept"), [("/home/private/a b.csv", "a b.csv"), ("../private/a.npz", "a.npz"), ("tfds:a/b", "tfds:a/b")]
)
def test_the_copy_names_no_place(tmp_path, source, kept):
    data, cluster = {"source": source, "tfds_dir": "/private/tfds"}, {"sbatch": {"account": "private"}}
    study = make_study(RELU, WINNER, data=data, plugins=["/private/mine.py"], cluster=cluster)
    folder = StudyFolder(save(study, tmp_path / "private"))
    folder.write_manifest(study.manifest.model_copy(update={"warnings": (f"{source} has duplicates",)}), tmp_path)
    publish(folder.path, tmp_path / "copy")
    content = b"".join(file.read_bytes() for file in (tmp_path / "copy").rglob("*.*"))
    assert b"private" not in content
    assert tmp_path.name.encode() not in content
    manifest = actbench.load(tmp_path / "copy").study.manifest
    assert (manifest.settings.data.source, manifest.warnings) == (kept, (f"{kept} has duplicates",))


@pytest.mark.parametrize(("weights", "is_named"), [("/home/private/tiny", True), ("owner/tiny", False)])
def test_a_path_in_a_models_name_is_warned_of(tmp_path, weights, is_named):
    arms = tuple(arm.model_copy(update={"model": f'llama(pretrained="{weights}")'}) for arm in PLAIN.manifest.arms)
    study = replace(PLAIN, manifest=PLAIN.manifest.model_copy(update={"arms": arms}))
    said = publish(save(study, tmp_path / "study"), tmp_path / "copy")
    assert said.count(f"Warning: the copy names {weights},") == is_named


def test_an_unfinished_study_and_an_occupied_folder_are_refused(tmp_path):
    unfinished = save(without(PLAIN, PLAIN.manifest.arms[0].swap.run_id(100)), tmp_path / "unfinished")
    with pytest.raises(InputError, match="is incomplete"):
        publish(unfinished, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
    before = sorted(unfinished.rglob("*"))
    with pytest.raises(InputError, match="is not empty"):
        publish(save(PLAIN, tmp_path / "study"), unfinished)
    assert sorted(unfinished.rglob("*")) == before


def test_a_copy_has_no_weights_and_continues_under_another_metric(small):
    small.run(test=True)
    publish(small.out, small.root / "copy")
    assert not list((small.root / "copy").rglob("weights.npz"))
    for out in ("out", "copy"):
        small.run("decision.metric=loss", test=True, out=out)
    assert figures(small.root / "copy") == figures(small.out)
