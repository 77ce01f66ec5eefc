"""Whole studies on streamed tokens."""

import json
import math
import os
import shutil
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from scipy.special import log_softmax

import actbench
from actbench.analysis.jackknife import leave_out
from actbench.config import load_config
from actbench.errors import InputError
from actbench.executors import cluster
from actbench.store import StudyFolder
from actbench.study import data_use, testing
from actbench.study.plan import make_plan
from actbench.tasks.metrics import METRICS, pooled
from tests.cli.test_signals import wait_for_checkpoint
from tests.data.test_repeated_text import is_new, prose
from tests.data.test_text_splits import records
from tests.data.test_tokenising import documents, lines
from tests.data.test_tokens import headed, tokens_of
from tests.executors.conftest import Inline
from tests.models.test_llama import SAVED
from tests.small import ONE_ARM, SmallStudy, results_of, start

STATES = 16
MODEL = "models=llama(width=16, depth=1, heads=2, context=16)"
SHARDS = ("data.source=chain", f"data.vocab_size={STATES}", "data.test_fraction=0.2")
CHAIN = (*ONE_ARM, MODEL, *SHARDS, "train.eval_examples=64", "seeds=5")
LONG = ("train.steps=600", "train.eval_every=100")


def write_chain(root):
    """Shards of a Markov chain. Returns its entropy rate, and its own loss on the validation tokens."""
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.full(STATES, 0.3), STATES)
    draws = [iter(rng.choice(STATES, 100_000, p=row).tolist()) for row in transitions]
    tokens = [0]
    for _ in range(220_000):
        tokens.append(next(draws[tokens[-1]]))
    (root / "chain").mkdir()
    for name, part in zip(("train_1", "train_2", "val_0"), np.split(tokens, [70_001, 200_000]), strict=True):
        (root / "chain" / f"chain_{name}.bin").write_bytes(headed(part))
    stationary = np.linalg.matrix_power(transitions, 500)[0]
    entropy = -stationary @ (transitions * np.log(transitions)).sum(axis=1)
    return entropy, -np.log(transitions[part[:-1], part[1:]]).mean()


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    study = SmallStudy(tmp_path_factory.mktemp("chain"))
    study.entropy, study.true_loss = write_chain(study.root)
    study.whole = study.run(*CHAIN, *LONG, test=True, out="whole").study
    return study


@pytest.mark.slow
def test_the_loss_on_a_markov_chain_comes_close_to_its_entropy_and_not_below(chain):
    (run,) = chain.whole.runs.values()
    assert chain.true_loss == pytest.approx(chain.entropy, abs=0.02)
    assert chain.true_loss < run.val.metrics["loss"] < chain.true_loss + 0.02
    assert run.val.n == 20_000
    assert chain.whole.manifest.data.constant_val.metrics["loss"] > chain.entropy + 0.5


@pytest.mark.slow
def test_a_streamed_run_continues_bit_identically_after_a_kill(chain):
    process = start(*chain.command("run", *CHAIN, *LONG, "train.checkpoint_seconds=0"))
    try:
        wait_for_checkpoint(chain, process, set())
    finally:
        process.kill()
        process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert not actbench.load(chain.out).study.runs
    continued = chain.run(*CHAIN, *LONG, test=True).study
    assert (results_of(continued), continued.tests) == (results_of(chain.whole), chain.whole.tests)


@pytest.mark.slow
def test_cluster_workers_stream_the_same_batches(chain, monkeypatch):
    monkeypatch.setattr(cluster, "find_engine", lambda *_: Inline())
    found = actbench.run(chain.config, chain.root / "cluster", True, executor="ray", overrides=(*CHAIN, *LONG)).study
    assert (results_of(found), found.tests) == (results_of(chain.whole), chain.whole.tests)


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["stacked", "sharded"])
def test_so_do_several_devices(chain, packing):
    overrides = (*CHAIN, *LONG, "seeds=5,6", f"execution.packing={packing}", "profile.enabled=true")
    command = [*chain.command("run", *overrides), "--out", chain.root / packing, "--test"]
    process = start(*command, steady=True, env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"})
    _, err = process.communicate()
    assert process.returncode == 0, err
    found = actbench.load(chain.root / packing).study
    ((run_id, expected),) = chain.whole.runs.items()
    assert (found.runs[run_id].environment.packing, found.runs[run_id].environment.devices) == (packing, 2)
    assert found.runs[run_id].curves.train_loss == pytest.approx(expected.curves.train_loss, abs=2e-3)
    assert all(cost.tokens_per_second for cost in found.profile.costs.values())


@pytest.mark.slow
def test_the_plan_counts_passes_and_warns_when_they_are_many(chain):
    few, many = (chain.plan(*CHAIN, f"train.steps={steps}").manifest for steps in (625, 6250))
    assert few.arms[0].passes == pytest.approx(625 * 16 * 16 / 159_999)
    assert few.data.sizes == "160,000 training, 20,001 validation and 40,000 test tokens"
    assert not few.warnings
    assert "10.0 passes" in many.warnings[0]
    with pytest.raises(InputError, match="bits_per_byte needs the bytes of the text"):
        chain.plan(*CHAIN, "decision.metric=bits_per_byte")


def test_a_large_splits_constant_scores_are_computed_once(chain, monkeypatch):
    monkeypatch.setattr(data_use, "_LARGE_BYTES", 0)
    arm = chain.plan(*CHAIN).arms[0]
    monkeypatch.delattr(data_use, "constant_columns")
    assert data_use.constant_val(arm.scorer, arm.dataset.training) == chain.whole.manifest.data.constant_val


@pytest.mark.slow
def test_bits_per_byte_is_the_code_length_over_the_real_bytes(small, monkeypatch, quick_compilation):
    monkeypatch.setattr(testing, "_MOST_PASSAGES", 25)
    texts = dict(zip(("train", "val", "test"), np.split(documents(40), [20, 30]), strict=True))
    for name, own in texts.items():
        (small.root / f"{name}.jsonl").write_text(lines(own.tolist()))
    overrides = "data.source=*.jsonl", "data.tokenizer=bpe(vocab=280)", "decision.metric=bits_per_byte"
    overrides += ("data.split=random",)
    results = small.run(*ONE_ARM, MODEL, *overrides, "train.select_metric=bits_per_byte", "seeds=5", test=True)
    ((run_id, run),) = results.study.runs.items()
    ((key, test),) = results.study.tests.items()
    for name, scores in (("val", run.val), ("test", test.scores)):
        logits, targets = results.predictions(run_id, name)
        bits = -log_softmax(logits.astype(float), axis=1)[np.arange(len(targets)), targets].sum() / math.log(2)
        assert scores.metrics["bits_per_byte"] == pytest.approx(bits / len("".join(texts[name]).encode()), rel=1e-5)
        assert scores.n == len(targets)
    assert len(results.predictions(run_id, "train").targets) == results.study.manifest.data.tokens["train"] - 1
    assert min(run.curves.val["bits_per_byte"]) == pytest.approx(run.val.metrics["bits_per_byte"], rel=1e-5)
    assert {len(column) for column in StudyFolder(small.out).test_examples(*key).values()} == {25}
    assert "bits per byte" in results.report("md")
    assert "bits_per_byte" in json.loads(results.report("json"))["runs"][0]["val"]


@pytest.mark.slow
def test_every_score_is_of_the_text_that_is_no_repeat(small, quick_compilation):
    rng, streams = np.random.default_rng(0), {}
    notice = prose(rng, 70)
    for name in ("train", "val", "test"):
        texts = [prose(rng, 90) + notice + "é" + prose(rng, 30) for _ in range(12)]
        rows = [{"text": text, "author": f"{name} {number // 3:02}"} for number, text in enumerate(texts)]
        (small.root / f"{name}.jsonl").write_text(records(rows))
        streams[name] = b"".join(b"\xff" + text.encode() for text in texts)
    overrides = "data.source=*.jsonl", "data.tokenizer=bytes", "data.group=author", "seeds=5"
    results = small.run(*ONE_ARM, MODEL, *overrides, test=True)
    ((run_id, run),), ((key, test),) = results.study.runs.items(), results.study.tests.items()
    counts = np.bincount(list(streams["train"]), minlength=256) + 0.5
    for index, name, scores, constant in (
        (1, "val", run.val, results.study.manifest.data.constant_val),
        (2, "test", test.scores, results.study.looks[0].constant),
    ):
        new = is_new(streams[name], list(streams.values())[:index], 32)
        expected = np.frombuffer(streams[name], np.uint8)[1:][new[1:]]
        logits, targets = results.predictions(run_id, name)
        assert targets.tolist() == expected.tolist()
        assert scores.n == constant.n == len(expected) == results.study.manifest.data.tokens[name] - 1 < 12 * 122
        nats = -log_softmax(logits.astype(float), axis=1)[np.arange(len(targets)), targets].sum()
        assert scores.metrics["bits_per_byte"] == pytest.approx(nats / math.log(2) / (expected < 255).sum(), rel=1e-5)
        assert constant.metrics["loss"] == pytest.approx(-np.log(counts[expected] / counts.sum()).mean(), rel=1e-5)
    assert len(leave_out(METRICS["loss"], StudyFolder(small.out).test_examples(*key), text=True)) == 4


def plan_of(source, model, *overrides):
    config = actbench.default_config()
    config.data.source, config.models, config.activations = str(source), [model], ["gelu"]
    return make_plan(load_config(config, overrides))


@pytest.mark.parametrize(
    ("source", "family"), [("a.txt", "llama"), ("texts", "transformer"), ("a.jsonl", "llama"), ("a.parquet", "llama")]
)
def test_a_small_text_and_a_model_are_enough(tmp_path, source, family):
    rng = np.random.default_rng(0)
    texts = [prose(rng, 150) for _ in range(6)]
    (tmp_path / "texts").mkdir()
    for number, text in enumerate(texts):
        (tmp_path / "texts" / f"{number}.txt").write_text(text)
    (tmp_path / "a.txt").write_text("".join(texts))
    (tmp_path / "a.jsonl").write_text(lines(texts))
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    data = plan_of(tmp_path / source, f"{family}(width=16, depth=1)").manifest.data
    assert "bits_per_byte" in data.metrics
    assert min(data.n_val, data.n_test) > 0


def test_a_pretrained_model_reads_a_text_with_its_own_tokenizer(tmp_path):
    shutil.copytree(SAVED / "grouped", tmp_path / "weights")
    words = {f"w{number}": number for number in range(37)}  # The weights have 3 more, as padding.
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "weights/tokenizer.json"))
    numbers = np.random.default_rng(0).integers(37, size=2000)
    (tmp_path / "a.txt").write_text(" ".join(f"w{number}" for number in numbers))
    model = f"llama(pretrained={str(tmp_path / 'weights')!r}, context=8)"
    (arm,) = plan_of(tmp_path / "a.txt", model, "activations=swiglu").arms
    assert arm.record.out_dim == 40
    assert tokens_of(arm.dataset, "train")[:1000].tolist() == numbers[:1000].tolist()


def test_a_tiny_llamas_short_run_evaluates_under_a_quarter_of_its_work(tmp_path):
    (tmp_path / "a.txt").write_text(prose(np.random.default_rng(0), 1_100_000))
    short = "train.steps=100", "train.batch_size=16", "data.tokenizer=bytes"
    (arm,) = plan_of(tmp_path / "a.txt", "llama(width=16, depth=1, context=64)", *short).arms
    train, data = arm.workload.train, arm.dataset.training
    during = (1 + math.ceil(100 / train.eval_every)) * (train.eval_examples or train.score_examples)
    # About every other run is reported, and so is scored on the test split.
    evaluated = during + train.score_examples + 2 * len(data.sample) + len(arm.dataset.test) / 2
    assert evaluated / (evaluated + 3 * 100 * 16) < 0.25


def test_scores_kept_by_passage_resample_as_the_windows_do():
    rng = np.random.default_rng(0)
    windows = {"loss": rng.random(1600), "bytes": 1 + rng.random(1600), "count": rng.integers(1, 9, 1600)}
    found = leave_out(METRICS["bits_per_byte"], pooled(windows, 400), text=True)
    nats, size = ((windows[name] * windows["count"]).reshape(20, 80).sum(axis=1) for name in ("loss", "bytes"))
    np.testing.assert_allclose(found, (nats.sum() - nats) / (size.sum() - size) / math.log(2), rtol=1e-12)


def test_too_few_examples_for_a_metric_are_refused(small):
    small.write_data(**{f"y_{name}": np.arange(size) % 2 for name, size in (("train", 96), ("val", 45), ("test", 50))})
    with pytest.raises(InputError, match="eval_examples=1 leaves too few examples to measure auc"):
        small.plan("data.task=binary", "train.eval_examples=1")
