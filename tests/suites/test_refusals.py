"""What a suite refuses, and that it has written nothing by then."""

import re

import pytest

import actbench
from actbench import InputError, api
from actbench.config import load_config
from actbench.config.loading import load_configs
from actbench.config.suite import folder_name
from actbench.models import MODELS


@pytest.mark.parametrize(
    ("task", "folder"),
    [
        ("digits", "digits"),
        ("CIFAR-10 (ViT)", "cifar-10-vit"),
        ("Größe", "grosse"),
        ("export", "export-task"),
        ("NUL", "nul-task"),
        ("report.html", "report-html"),
        ("-rf $(x)", "rf-x"),
    ],
)
def test_a_task_gets_a_plain_folder(task, folder):
    assert folder_name(task) == folder


def test_names_in_other_alphabets_get_folders_of_their_own():
    folders = set(map(folder_name, ["数字", "文本", "λ-net", "β-net", "+", "*"]))
    assert len(folders) == 6
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9-]*", folder) for folder in folders)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "has no tasks"),
        (["../up"], "is a path"),
        (["/tmp/x"], "is a path"),
        ([".."], "is a path"),
        (["a\\b"], "is a path"),
        ([" "], "one line"),
        (["a\nb"], "one line"),
        (["x" * 61], "one line"),
        ([3], "one line"),
        (["mnist", "MNIST"], "'mnist' and 'MNIST' would share the folder"),
        (["a", "b"], "'a' and 'b' have the same config"),
    ],
)
def test_bad_names_and_a_study_that_is_given_twice_are_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        actbench.run({name: actbench.default_config() for name in names}, tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("Second Task:train.steps=0", "task 'Second Task': train.steps"),
        ("second-task:activations=relu,relux", "task 'Second Task': .*relux"),
        ("second-task:data.source=lost.npz", "task 'Second Task': .*lost.npz"),
        ("frist:train.steps=5", "unknown task 'frist'. Did you mean 'first'"),
        ("data.source=a.npz", "have the same config"),
    ],
)
def test_one_bad_study_is_refused_before_any_trains(suite, override, message):
    with pytest.raises(InputError, match=message):
        suite.run(override)
    assert not suite.out.exists()


def test_an_override_for_one_task_prevails_over_one_for_all(suite):
    found = load_configs(suite.config, ["first:train.steps=7", "train.steps=9", "ladder={'a': {'train.steps': 3}}"])
    assert [config.settings.train.steps for config in found.values()] == [7, 9]


def test_a_name_that_is_defined_anew_for_each_task_is_refused(suite, monkeypatch):
    monkeypatch.setattr(MODELS, "own", dict(MODELS.own))
    definition = "    @actbench.model\n    def net(in_shape, out_dim, act, rngs):\n        return source\n    return c"
    suite.config.write_text(suite.config.read_text().replace("    return c", definition))
    with pytest.raises(InputError, match="defines the model 'net' 2 times"):
        suite.run()


def test_a_suite_and_a_study_keep_out_of_each_others_folders(trained):
    one = actbench.default_config()
    for refused in (lambda: actbench.run(one, trained.out), lambda: api.plan(one, trained.out)):
        with pytest.raises(InputError, match=r"holds a suite.*out/first, .*out/second-task$"):
            refused()
    with pytest.raises(InputError, match="holds one study"):
        actbench.run(trained.config, trained.out / "first")
    with pytest.raises(InputError, match="not empty"):
        actbench.run(trained.config, trained.root)
    with pytest.raises(InputError, match="is a suite of the tasks first, Second Task"):
        load_config(trained.config)
