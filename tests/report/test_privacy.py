"""Nothing private is in a file that `publish`, `export`, `tensorboard`, `judge --export` or `pool` makes for others."""

import ast
import contextlib
import json
import re
import shutil
import typing
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pydantic import BaseModel
from typer.testing import CliRunner

import actbench
from actbench import InputError, records
from actbench.cli.app import app
from actbench.store import StudyFolder
from scripts.support.synthetic import edited, make_study, save
from tests.report.studies import BASE, NEAR, RELU, STRONG, WINNER

MARK = "zqmarker"


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def contents(file):
    """Yield a file's bytes, and those that an archive or a PDF has compressed."""
    yield (content := file.read_bytes())
    if file.suffix == ".npz":
        with zipfile.ZipFile(file) as archive:
            yield from map(archive.read, archive.namelist())
    for stream in re.findall(rb"stream\n(.*?)endstream", content, re.DOTALL) if file.suffix == ".pdf" else ():
        with contextlib.suppress(zlib.error):
            yield zlib.decompress(stream)


def leaks(folder):
    """Return the files that have the marker in their name or content, in any of the encodings that formats use."""
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert files
    return [
        name
        for file in files
        if MARK in (name := file.relative_to(folder).as_posix())
        or any(MARK.encode() in content.replace(b"\0", b"").lower() for content in contents(file))
    ]


def report(folder):
    return json.loads(actbench.load(folder).report("json"))


def without_text(value):
    """Keep the numbers. A copy has no next command, nor the reason that goes with one, and fewer warnings."""
    if isinstance(value, dict):
        return [without_text(inner) for key, inner in value.items() if key not in ("next", "reasons", "warnings")]
    return list(map(without_text, value)) if isinstance(value, list) else None if isinstance(value, str) else value


def assert_same_results(copy, study):
    ours, theirs = report(copy), report(study)
    assert without_text(ours) == without_text(theirs)
    for key in ("finding", "standing", "stop"):
        assert [row[key] for row in ours["decisions"]] == [row[key] for row in theirs["decisions"]]
    assert ours["decisions"]


@pytest.fixture
def text_for_figures(monkeypatch):
    """Drawing is slow, so these tests write all that a chart holds. The test on a real study draws."""
    from actbench.report import drawing

    def describe(chart, format, **options):
        return f'<svg viewBox="0 0 1 1"></metadata>{chart!r}'.encode()

    monkeypatch.setattr(drawing, "draw", describe)


# The allowed fields


def stored_kinds(kind, found):
    """Collect the records and settings that a type holds."""
    if isinstance(kind, type) and issubclass(kind, BaseModel) and kind not in found:
        found.add(kind)
        for field in kind.model_fields.values():
            stored_kinds(field.annotation, found)
    for inner in typing.get_args(kind):
        stored_kinds(inner, found)
    return found


def test_every_field_of_every_stored_record_and_setting_has_a_rule():
    from actbench.report.privacy import FIELDS

    roots = records.Manifest | records.Look | records.RunRecord | records.TestRecord | records.Profile | records.RunSpec
    kinds = stored_kinds(roots | records.study.Forecast, set())
    fields = {f"{kind.__name__}.{name}" for kind in kinds for name in kind.model_fields}
    ruled = {f"{kind.__name__}.{name}" for kind, rules in FIELDS.items() for name in rules}
    assert not fields - ruled, "Decide whether these may leave the machine, and give them a rule in report/privacy.py."
    assert not ruled - fields
    for kind, rules in FIELDS.items():
        holders = {name for name, field in kind.model_fields.items() if stored_kinds(field.annotation, set())}
        assert holders == {name for name, rule in rules.items() if rule == "inner"}


def test_a_study_and_a_score_table_have_no_part_that_the_redactor_does_not_know():
    from actbench.analysis.scores import Cell, ScoredArm, ScoreTable

    known = {
        records.Study: "manifest runs profile looks tests test_examples damaged missing_looks unknown_looks folder "
        "forecast",
        ScoreTable: "source rules metrics rows groups splits constant is_complete warnings seed_names",
        ScoredArm: "name activation model written_model group_key baseline model_key activation_key steps total_flops "
        "params reference matches_time fault",
        Cell: "rules arm stage seeds rows stops key cost stop plan trial selection jackknife lacks_seeds_of choice "
        "_estimates",
    }
    for kind, names in known.items():
        assert set(kind.__dataclass_fields__) == set(names.split()), "Handle it in `Redactor.study` or `.table`."


def test_each_public_warning_is_one_that_actbench_gives():
    from actbench.report import public_warnings

    def texts(file):
        nodes = ast.walk(ast.parse(file.read_bytes()))
        return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]

    own = Path(public_warnings.__file__)
    written = "\n".join(text for file in own.parents[1].rglob("*.py") if file != own for text in texts(file))
    longest = [max(re.split(r"\{\w*\}|\. ", text), key=len).strip(" .:,") for text in public_warnings._SENTENCES]
    assert [part for part in longest if part not in written] == []


def test_a_field_without_a_rule_is_left_out(tmp_path, monkeypatch):
    from actbench.report.privacy import FIELDS

    study = make_study(RELU, WINNER, data={"text_field": MARK}, tested=True)
    study = edited(study, next(iter(study.runs)), outputs_digest=MARK)
    monkeypatch.delitem(FIELDS[records.RunRecord], "outputs_digest")
    monkeypatch.delitem(FIELDS[type(study.manifest.settings.data)], "text_field")
    monkeypatch.delitem(actbench.report.privacy._SETTINGS, "data.text_field")
    command("publish", save(study, tmp_path / "study"), tmp_path / "copy")
    assert leaks(tmp_path / "study")
    assert not leaks(tmp_path / "copy")


def test_the_words_and_sources_of_actbench_are_public():
    from actbench.data import all_sources
    from actbench.models import MODELS
    from actbench.models.init import RULES
    from actbench.report.privacy import SOURCES, WORDS

    def words(kind):
        own = typing.get_args(kind)
        return set(own) if typing.get_origin(kind) is typing.Literal else set().union(*map(words, own))

    parameters = [each for family in MODELS.builtin.values() for each in family.parameters.values()]
    chosen = set().union(*(words(each.annotation) for each in parameters))
    assert {"rms", "flatten"} <= chosen
    assert chosen | set(RULES) <= WORDS
    assert set(SOURCES) == {name for name in all_sources() if name.isidentifier()}


@pytest.mark.parametrize(
    "text",
    [
        *("relu", "swish(beta = 2, learn=True)", "prelu(learn=(a,))", 'gated("swish(beta=-2)")', "gated(mish)"),
        *('formula("z / a", a=2, ranges={"a": (0, None)}, name="mine #1")', "mlp(norm=rms, init=he, width=(3, 4))"),
        'llama(pretrained="HuggingFaceTB/SmolLM2-135M")',
        'sites(layers(relu2, "swiglu"), norm=dyt, gate=formula("z / 2"), router=None)',
    ],
)
def test_a_public_spelling_stays_as_it_is(text):
    from actbench.report.privacy import Redactor

    assert Redactor().spelling(text) == text


@pytest.mark.parametrize(
    "text",
    [
        *("f(a=M)", "f('M')", "f(a=['M', 1])", "f(a={'M': 1})", "f(a={'b': 'M'})", "f(a=g(b='M'))", "f(name='M')"),
        *("gated(f(a='M'))", "gated(\"f(a='M')\")", "gated(f, a='M')", "f(learn='/M')", "f(a=1)  # M", "f(a='M' 'é')"),
        *("sites(relu, norm=f(a='M'))", "layers(relu, \"torch('M.py:F')\")", "sites(relu, name='M')"),
        *("llama(pretrained='/M')", "llama(pretrained='../M')", "llama(pretrained='~/M')", "f(a='C:\\\\M')", "/M("),
    ],
)
def test_text_is_private_wherever_it_stands_in_a_spelling(text):
    from actbench.report.privacy import Redactor

    assert "M" not in Redactor().spelling(text)


def test_a_warning_is_shared_only_as_a_known_sentence():
    from actbench.report.public_warnings import public_warnings

    repeats = "1,200 of the 3,000 test rows repeat a train row. If they are duplicates, test scores are too good."
    dropout = "draws random numbers when it is evaluated, as dropout that is left on does, which worsens its scores."
    names = {"net(a='/x')": "net(a='<private 1>')"}
    warnings = [
        f"{repeats} One is {MARK}.",
        f"net(a='/x') {dropout} Use act.dropout.",
        f"Column '{MARK}' looks like a copy of the target, and data.keep keeps it as an input.",
        f"A new warning quotes {MARK}.",
        "In column 'a', 12.5 is far from the rest.",
    ]
    said = public_warnings(warnings, names)
    assert said == (
        repeats,
        f"net(a='<private 1>') {dropout}",
        "[withheld] looks like a copy of the target, and data.keep keeps it as an input.",
        "Warnings that are withheld here, since they may quote the data or a path: 2.",
    )
    assert public_warnings(said, {name: name for name in names.values()}) == said


@pytest.mark.parametrize(
    ("warning", "kept"),
    [
        (
            "3 of the 40 test documents repeat one of an earlier split, so their scores are too good.",
            "3 of the 40 test",
        ),
        (f"{MARK}.bin is named as held-out data, but it is the only file, so most of it is trained on.", "trained on"),
        (f"Column '{MARK}' looks like an identifier. If it is, add it to data.ignore.", "identifier"),
        (
            f"Column '{MARK}' has the value 777 in the test split, which after scaling is 777 times as large as any in "
            "training. That row may decide the test scores.",
            "may decide the test scores",
        ),
        ("2 of the 900 val characters, such as '7', are not in the training text, and are not scored.", "2 of the 900"),
    ],
)
def test_a_warning_that_a_reader_needs_is_shared_without_its_cells(warning, kept):
    from actbench.report.public_warnings import public_warnings

    (said,) = public_warnings([warning], {})
    assert (kept in said, MARK in said, "7" in said) == (True, False, False)
    assert public_warnings([said], {}) == (said,)


# Each kind of leak


def marked_study(**settings):
    """A study with the marker in each setting, name and warning that can hold a path, and an earlier look."""
    model = f"net(table='/{MARK}/a')"
    fakes = [
        replace(RELU, model=model),
        replace(WINNER, model=model, activation=f"mine(table='/{MARK}/1/t.npy')"),
        replace(NEAR, model=model, activation=f"mine(table='/{MARK}/2/t.npy')"),
    ]
    common = {
        "data": {"source": f"/{MARK}/{MARK}.csv", "tfds_dir": f"/{MARK}", "tokenizer": f"./{MARK}"},
        "plugins": [f"~/{MARK}/{MARK}.py"],
        "cluster": {"address": MARK, "partition": MARK, "sbatch": {"account": MARK}},
    }
    gone = replace(NEAR, model=model, activation=f"old(tag={MARK})")
    earlier = make_study(fakes[0], gone, tested=True, **common)
    study = make_study(*fakes, tested=True, earlier=earlier, **common, **settings)
    other = records.OtherLook(folder=f"{MARK}-grant", time="2026-01-02T00:00:00", same_question=False)
    looks = tuple(look.model_copy(update={"elsewhere": (other,)}) for look in study.looks)
    warnings = (f"In column 'city', '{MARK}' occurs once.", f"/{MARK}/shard.bin is not used.")
    return replace(study, manifest=study.manifest.model_copy(update={"warnings": warnings}), looks=looks)


def test_a_copy_has_no_path_no_cell_and_no_other_studys_name(tmp_path):
    source = save(marked_study(), tmp_path / MARK)
    with (source / "looks.jsonl").open("a") as ledger:
        ledger.write(f'{{"damaged": "{MARK}"\n')
    said = command("publish", source, tmp_path / "copy")
    assert not leaks(tmp_path / "copy")
    assert f"<data> stands for '/{MARK}/{MARK}.csv'" in said
    assert_same_results(tmp_path / "copy", source)
    found = report(tmp_path / "copy")
    assert [row["activation"] for row in found["decisions"]] == [f"mine(table='<private {n}>')" for n in (2, 3)]
    assert (found["test_looks"], found["missing_looks"], len(found["looks_elsewhere"])) == (3, 1, 1)
    command("diff", source, tmp_path / "copy")
    command("publish", tmp_path / "copy", tmp_path / "again")
    assert report(tmp_path / "again") == found


def test_rungs_ablations_and_recipes_are_private_in_any_form():
    from actbench.report.privacy import Redactor

    loss, model = f"mine(w='{MARK}')", f"net(a={MARK})"
    changes = [
        *({"train.loss": loss}, {"train": {"loss": loss, "steps": 5}}, {"models": [model]}, {"models": f"{model}, a"}),
        *({"models.table": MARK}, {"model": {"table": [MARK]}}, {"tune.recipe": {"train.optimizer": [loss, "sgd"]}}),
        {"tune": {"recipe": json.dumps({"train.optimizer": [loss]})}},
    ]
    for change in changes:
        public = json.dumps(Redactor().variants({"S": change}))
        assert (MARK in public, "<private 1>" in public) == (False, True), change
    plain = {"S": {"models.norm": "rms", "train": {"steps": 5}, "init": "he", "seeds": 3, "models": "mlp, cnn"}}
    assert Redactor().variants(plain) == plain


def test_weights_in_a_folder_are_private_though_it_is_named_like_a_repository(tmp_path):
    (tmp_path / MARK / "tiny").mkdir(parents=True)
    fakes = [replace(fake, model=f'llama(pretrained="{MARK}/tiny")') for fake in (RELU, WINNER)]
    command("publish", save(make_study(*fakes, data={"tokenizer": f"{MARK}/tiny"}), tmp_path / "study"), tmp_path / "a")
    assert not leaks(tmp_path / "a")


@pytest.mark.parametrize("name", ["export", "tensorboard"])
def test_an_export_is_as_private_as_a_copy(tmp_path, name, text_for_figures):
    study = marked_study()
    tuning = next(run for run in study.runs if run.endswith("-0"))
    crashed = edited(study, tuning, status="crashed", val=None, error=f'File "/{MARK}/a.py"\nOSError: /{MARK}/t.npy')
    for index, each in enumerate((study, crashed)):
        command(name, save(each, tmp_path / f"{MARK}{index}"), "--out", tmp_path / f"paper{index}")
        assert not leaks(tmp_path / f"paper{index}")


def test_the_export_of_a_table_of_scores_keeps_its_labels_and_no_path(tmp_path, text_for_figures):
    arms = {f"/{MARK}": BASE, f"mine(/{MARK}/1)": STRONG[:3], f"mine(/{MARK}/2)": BASE[::-1], "x/2": STRONG}
    rows = [f"/{MARK}/net,{name},~/{MARK}/{seed},{x},{MARK}" for name, xs in arms.items() for seed, x in enumerate(xs)]
    (table := tmp_path / f"{MARK}.csv").write_text("\n".join(["model,activation,seed,score,note", *rows]))
    options = ("--baseline", f"/{MARK}", "--margin", "0.005", "--higher-is-better", "--format", "json")
    printed = json.loads(command("judge", table, *options, "--export", tmp_path / "paper"))
    assert not leaks(tmp_path / "paper")
    exported = json.loads((tmp_path / "paper/report.json").read_text())
    assert without_text(exported) == without_text(printed)
    findings = [[row["finding"] for row in found["decisions"]] for found in (exported, printed)]
    assert findings[0] == findings[1]
    assert (findings[0][0], findings[0][2]) == ("unsettled", "wins")
    assert exported["warnings"][0].startswith("Seeds are missing: mine(<private 3>) in <private 2> lacks 2 of")
    names = [row["activation"] for row in exported["decisions"]]
    assert (len(set(names)), names[-1]) == (3, "x/2")


@pytest.mark.parametrize("format", ["latex", "md"])
def test_a_pooled_table_for_a_paper_names_no_folder(tmp_path, format):
    fakes = [replace(fake, model=f"net(a='/{MARK}')") for fake in (RELU, WINNER)]
    first = save(make_study(RELU, WINNER), tmp_path / MARK / "a")
    second = save(make_study(*fakes, data={"source": f"/{MARK}/a.csv"}), tmp_path / f"{MARK}-b")
    text = command("pool", first, second, "--format", format)
    assert MARK not in text
    assert "study 1 (mnist1d): mlp" in text


# A real study

PLUGIN = """
import jax.numpy as jnp
import numpy as np
from flax import nnx

import actbench

@actbench.activation
def scaled(z, table="", tag="{mark}-default"):
    return jnp.tanh(z) * (float(np.load(table)) if table else 1.0)

@actbench.model
def net(act, in_shape, out_dim, rngs, width=8, table="", other="{mark}-default"):
    return nnx.Sequential(act.dense(in_shape[0], width), act.head(width, out_dim))

@actbench.loss
def weighted(model, x, y, table=""):
    return -jnp.take_along_axis(nnx.log_softmax(model(x)), y[:, None], 1)[:, 0] * float(np.load(table))

@actbench.metric(higher_is_better=True)
def right(outputs, targets, tag=""):
    return (outputs.argmax(-1) == targets).astype(float)
"""
CONFIG = """
import actbench

def get_config():
    c = actbench.default_config()
    c.data.source = "{home}/{mark}.csv"
    c.data.target = "label"
    c.data.split = "random"
    c.data.metrics = ["right(tag={mark})"]
    c.decision.metric = "right(tag={mark})"
    c.plugins = ["~/{mark}_plugin.py"]
    c.models = ['net(table="{home}/1.npy")']
    c.activations = ['scaled(table="{home}/1.npy")', 'scaled(table="{home}/2.npy", tag={mark})']
    c.train.loss = 'weighted(table="{home}/1.npy")'
    c.train.steps = 8
    c.train.eval_every = 4
    c.train.batch_size = 16
    c.tune.learning_rates = []
    c.seeds = [5, 6]
    return c
"""


@pytest.mark.slow
def test_a_planted_marker_is_in_no_file(tmp_path, monkeypatch, quick_compilation):
    home, rng = tmp_path / f"home-{MARK}", np.random.default_rng(0)
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    for number in (1, 2):
        np.save(home / f"{number}.npy", float(number))
    cities = [f"{MARK}ville", f"{MARK}ville".upper(), "Oslo"]
    labels = ["yes", "no"] * 60 + [MARK]
    rows = [f"{rng.normal(label == 'yes'):.4f},{rng.choice(cities)},{label}" for label in labels]
    (home / f"{MARK}.csv").write_text("\n".join(["x,city,label", *rows]))
    (home / f"{MARK}_plugin.py").write_text(PLUGIN.format(mark=MARK))
    (config := home / "study.py").write_text(CONFIG.format(mark=MARK, home=home))
    actbench.run(config, other := home / f"{MARK}-other")
    shutil.copytree(other, study := home / "study")
    for folder in (other, study):
        actbench.run(config, folder, test=True)
    found = report(study)
    assert any(f"{MARK}ville" in warning for warning in found["warnings"])
    assert (found["looks_elsewhere"][0]["folder"], found["decisions"][0]["standing"]) == (other.name, "confirmatory")

    out = tmp_path / "shared"
    command("publish", study, out / "copy")
    for name in ("export", "tensorboard"):
        command(name, study, "--out", out / "paper")
    assert {".pdf", ".svg", ".npz", ".jsonl", ".html"} <= {file.suffix for file in out.rglob("*")}
    assert not leaks(out)
    assert_same_results(out / "copy", study)

    with pytest.raises(InputError, match=r"withholds <data> in data\.source") as refusal:
        actbench.run(out / "copy", tmp_path / "new")
    assert not (tmp_path / "new").exists()
    real = StudyFolder(study).manifest().settings.dotted()
    keys = re.findall(r"--set ([\w.]+)=", str(refusal.value))
    overrides = [f"{key}={', '.join(real[key]) if isinstance(real[key], list) else real[key]}" for key in keys]
    actbench.run(out / "copy", tmp_path / "new", test=True, overrides=overrides)
    command("diff", tmp_path / "new", out / "copy", "--tolerance", "0")
    assert actbench.run(config, out / "copy").runs.status.eq("done").all()


@pytest.mark.slow
def test_a_copy_is_repeated_once_it_is_told_where_the_data_is(small):
    small.run(test=True)
    command("publish", small.out, copy := small.root / "copy")
    with pytest.raises(InputError, match=r"--set data\.source=\.\.\., or"):
        actbench.run(copy, small.root / "new")
    command("run", copy, "--out", small.root / "new", "--set", f"data.source={small.root / 'data.npz'}", "--test")
    assert small.report("new")["runs"] == report(copy)["runs"]
