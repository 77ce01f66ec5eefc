import json

import pytest

import actbench
from actbench import InputError
from actbench.report.publishing import publish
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
def test_files_may_keep_their_names_and_never_their_places(tmp_path, source, kept):
    data, cluster = {"source": source, "tfds_dir": "/private/tfds"}, {"sbatch": {"account": "private"}}
    study = make_study(RELU, WINNER, data=data, plugins=["/private/mine.py", "private/2/mine.py"], cluster=cluster)
    publish(save(study, tmp_path / "private"), tmp_path / "copy", keep_names=True)
    content = b"".join(file.read_bytes() for file in (tmp_path / "copy").rglob("*.*"))
    assert b"private" not in content
    assert tmp_path.name.encode() not in content
    settings = actbench.load(tmp_path / "copy").study.manifest.settings
    assert (settings.data.source, settings.plugins) == (kept, ("mine.py", "<plugin 2>"))


def test_an_unfinished_study_and_an_occupied_folder_are_refused(tmp_path):
    unfinished = save(without(PLAIN, PLAIN.manifest.arms[0].swap.run_id(100)), tmp_path / "unfinished")
    with pytest.raises(InputError, match="is incomplete"):
        publish(unfinished, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
    before = sorted(unfinished.rglob("*"))
    with pytest.raises(InputError, match="is not empty"):
        publish(save(PLAIN, tmp_path / "study"), unfinished)
    assert sorted(unfinished.rglob("*")) == before


@pytest.mark.slow
def test_a_copy_has_no_weights_and_continues_under_another_metric(small):
    small.run(test=True)
    publish(small.out, small.root / "copy")
    assert not list((small.root / "copy").rglob("weights.npz"))
    for out in ("out", "copy"):
        small.run("decision.metric=loss", test=True, out=out)
    assert figures(small.root / "copy") == figures(small.out)
