"""The llama family, and its pretrained weights. scripts/compare_llama.py wrote `llamas/` with `transformers`."""

import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy import special
from tokenizers import Tokenizer
from tokenizers.models import BPE

import actbench
from actbench.errors import InputError
from actbench.models import Network, resolve_model
from actbench.models.budget import count
from actbench.models.kernels import Kernels, attend, using
from actbench.training.program import Program
from scripts.support.llama import logits_of
from tests.models.building import built, matched, model_config, normal, outputs, small_model_config
from tests.small import ONE_ARM

SAVED = Path(__file__).with_name("llamas")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("name", ["grouped", "untied"])
def test_a_tiny_llama_gives_the_logits_of_transformers(name):
    with np.load(SAVED / f"{name}.npz") as theirs:
        np.testing.assert_allclose(logits_of(str(SAVED / name), theirs["tokens"]), theirs["logits"], atol=1e-4)


@pytest.mark.slow
def test_smollm2_gives_the_logits_of_transformers_on_real_text():
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        resolve_model(f"llama(pretrained={SMOLLM!r})")
    except InputError as error:
        if "Hugging Face Hub" not in str(error):
            raise
        pytest.skip(str(error))
    with np.load(SAVED / f"{Path(SMOLLM).name}.npz") as theirs:
        ours = logits_of(SMOLLM, theirs["tokens"])[..., :: theirs["stride"]]
        np.testing.assert_allclose(ours, theirs["logits"], rtol=0, atol=1e-3)


def test_a_llama_with_qk_norm_and_a_plain_activation_agrees_with_numpy():
    network, weights, _ = built(small_model_config("llama", "qk_norm=True"))
    weights = weights._replace(params=jax.tree.map(lambda a: a + 0.3 * normal(*a.shape), weights.params))
    p = {name.removeprefix("blocks/0/"): array for name, array in network.named(weights).items()}
    tokens = np.array([3, 1, 4, 1, 5])

    def norm(x, gain):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * gain

    def turned(x):
        return (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * np.outer(range(5), [1, 10_000**-0.5]))

    x = p["tokens/table"][tokens]
    query, key, value = (
        norm(x, p["attention_norm/scale"]) @ p[f"attention/{n}/kernel"] for n in ("query", "key", "value")
    )
    key, heads = turned(norm(key, p["attention/key_norm/scale"])), []
    for part in np.split(query, 2, axis=1):
        scores = (turned(norm(part, p["attention/query_norm/scale"])) @ key.conj().T).real / 4**0.5
        heads.append(special.softmax(np.where(np.tri(5), scores, -np.inf), axis=1) @ value)
    x = x + np.hstack(heads) @ p["attention/out/kernel"]
    hidden = np.maximum(norm(x, weights.params["blocks"]["0"]["norm"]["scale"]) @ p["feed_forward/up/gate/kernel"], 0)
    x = norm(x + hidden @ p["feed_forward/down/kernel"], weights.params["norm"]["scale"])
    np.testing.assert_allclose(outputs(network, weights, tokens[None])[0][0], x @ p["tokens/table"].T, atol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_grouped_heads_are_repeated_heads(fused):
    query, key, value = normal(2, 5, 6, 4), normal(2, 5, 2, 4, seed=1), normal(2, 5, 2, 4, seed=2)
    scores = np.einsum("bqhk,bthk->bhqt", query, key.repeat(3, axis=2)) / 2
    shares = special.softmax(np.where(np.tri(5), scores, -np.inf), axis=-1)
    with using(Kernels(fused_attention=fused)):
        found = jax.jit(lambda *parts: attend(*parts, causal=True))(query, key, value)
    np.testing.assert_allclose(found, np.einsum("bhqt,bthk->bqhk", shares, value.repeat(3, axis=2)), atol=1e-5)


def test_a_llamas_parameters_and_flops_are_those_on_paper():
    config = model_config("llama(64, 3, 4, 2, 96, 32, tied=False)", "swiglu", (32,), 100)
    matrices = 3 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 96) + 64 * 100
    counts = count(Network(config), 5)
    assert counts.params == matrices + 100 * 64 + 7 * 64
    assert counts.flops == 3 * 2 * 5 * 32 * (matrices + 3 * 2 * 32 * 64)


@pytest.mark.parametrize(("multiple", "hidden"), [(1, 341), (8, 344), (32, 352)])
def test_a_matched_width_is_the_nearest_multiple(multiple, hidden):
    match = matched(model_config("llama(depth=1)", "swiglu", (64,)), multiple_of=multiple)
    assert (match.model_config.model.width, match.mismatch) == (hidden, pytest.approx(3 * hidden / 1024 - 1))


def test_every_layers_width_is_a_multiple_and_the_plan_shows_what_remains(small):
    match = matched(model_config("mlp(width=(200, 100), depth=2)", "swiglu"), multiple_of=16, tolerance=0.1)
    assert [width % 16 for width in match.model_config.model.layer_widths] == [0, 0]
    overrides = ("models=resmlp(width=32, depth=1, bias=False)", "activations=relu,swiglu", "budget.multiple_of=32")
    with pytest.raises(InputError, match=r"differ by \+12.5%.*hidden=192, which would match, lower budget.multiple_of"):
        small.plan(*overrides)
    arms = small.plan(*overrides, "budget.tolerance=0.15").manifest.arms
    assert [(arm.width, arm.mismatch) for arm in arms] == [(128, 0), (96, 0.125)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("heads=3", "heads=3 must divide width=128"),
        ("heads=8, kv_heads=3", "kv_heads=3 must divide heads=8. Choose from: 1, 2, 4, 8"),
        ("width=12", "must be even: width=12 and heads=4 give 3"),
        ("rope_frequencies=(1, 0.5)", "a head has 16 pairs"),
        ("init=pretrained", "Name the weights in the model"),
        ("pretrained=Owner/Name-1B", "with the quotes"),
    ],
)
def test_a_llama_that_cannot_be_built_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Network(model_config(f"llama({arguments})", in_shape=(64,), init="pretrained" if "init" in arguments else "he"))


@pytest.fixture
def tuning(small):
    """The overrides of a study that starts from the weights in `small.root / "weights"`."""
    shutil.copytree(SAVED / "grouped", small.root / "weights")
    tokens = [*range(40), *np.random.default_rng(0).integers(8, size=1000)]
    (small.root / "text.txt").write_text("".join(chr(65 + token) for token in tokens))
    data = "data.source=text.txt", "data.tokenizer=None", "data.split=random"
    return *ONE_ARM, *data, "models=llama(pretrained=weights, context=8)", "activations=swiglu"


def rewrite(folder, config=(), **tensors):
    """A tensor of None is removed. A double underscore in a name stands for a dot."""
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | dict(config)))
    arrays = load_file(folder / "model.safetensors") | {name.replace("__", "."): a for name, a in tensors.items()}
    save_file({name: array for name, array in arrays.items() if array is not None}, folder / "model.safetensors")


@pytest.mark.slow
def test_a_study_starts_from_the_weights_and_keeps_their_widths(small, tuning):
    quickly = "train.steps=10", "train.learning_rate=0.01"
    study = small.run(*tuning, "activations=swiglu,gated(prelu)", "seeds=1,2", *quickly).study
    assert [(arm.width, arm.init) for arm in study.manifest.arms] == [(24, "pretrained")] * 2
    val = small.plan(*tuning).arms[0].dataset.training.val
    log_shares = special.log_softmax(logits_of(str(SAVED / "grouped"), val.x), axis=-1)
    expected = -np.take_along_axis(log_shares, val.y[..., None], axis=-1)[val.y >= 0].mean()
    own, changed = ([study.runs[arm.swap.run_id(seed)] for seed in (1, 2)] for arm in study.manifest.arms)
    assert [run.initial_val.metrics["loss"] for run in own] == pytest.approx([expected] * 2, rel=1e-5)
    assert abs(changed[0].initial_val.metrics["loss"] - expected) > 1e-3
    assert len({run.val.metrics["loss"] for run in own + changed}) == 4
    assert all(run.val.metrics["loss"] < expected - 0.3 for run in own + changed)
    results = actbench.load(small.out)
    assert results.model(own[0].id)(val.x).shape == log_shares.shape
    assert "all started from its weights" in " ".join(results.report("md").split())


def test_the_weights_are_in_the_run_id_and_not_in_the_program(small, tuning):
    def key_and_program(*overrides):
        (arm,) = small.plan(*tuning, *overrides).arms
        workload, job = arm.job(arm.record.swap, 0)
        program = Program(workload)
        program.abstract_state(job)
        return arm.record.swap.key, program._init._traced.lower().as_text(), lambda: program.init([job])

    key, text, init = key_and_program()
    shutil.copytree(small.root / "weights", small.root / "moved")
    assert key_and_program("models=llama(pretrained=moved, context=8, width=16)", "init=he")[0] == key
    gain = load_file(small.root / "weights/model.safetensors")["model.norm.weight"]
    rewrite(small.root / "weights", model__norm__weight=gain + gain)
    other_key, other_text, _ = key_and_program()
    assert (other_key != key, other_text) == (True, text)
    with pytest.raises(InputError, match="have changed since this study was planned"):
        init()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["activations=swiglu,gelu"], "gelu in llama.*does not fit the weights.*gate and a second projection"),
        (["models=llama(pretrained=weights, hidden=32)"], "hidden=32 does not fit the weights, which have hidden=24"),
        (["models=llama(pretrained=weights, qk_norm=True)"], "qk_norm=True does not fit"),
        (["models=llama(pretrained=weights, context=65)"], "longer than the 64"),
        (["models=llama(pretrained=weights, init=he)"], "nothing to initialise"),
        (["models=llama(pretrained='./absent')"], "there is no folder"),
        (["models=llama(pretrained='.')"], "has no config.json"),
        (["data.source=short.txt"], "vocabulary of 40, and the data has one of 3. Set data.tokenizer='weights'"),
    ],
)
def test_a_study_that_does_not_fit_the_weights_is_refused(small, tuning, overrides, message):
    (small.root / "short.txt").write_text("abc" * 200)
    with pytest.raises(InputError, match=message):
        small.plan(*tuning, *overrides)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "gpt2"}, {}, "weights/config.json: this is another architecture: its model_type is 'gpt2'"),
        ({"quantization_config": {"bits": 4}}, {}, "config.json: its weights are quantised"),
        ({"hidden_size": None}, {}, "config.json: hidden_size: "),
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "scaled as 'yarn'"),
        ({"mlp_bias": True}, {}, "attention_bias and mlp_bias differ"),
        ({"intermediate_size": 32}, {}, r"model.safetensors disagrees with its config.json: .*mlp.*has shape"),
        ({"num_hidden_layers": 1}, {}, "model.safetensors is of another architecture: it holds model.layers.1"),
        ({"tie_word_embeddings": False}, {}, "lack lm_head.weight"),
        ({}, {"lm_head__weight": np.ones((40, 16), "f4")}, "an output layer of its own"),
        ({}, {"model__norm__weight": np.ones(16, "i1")}, "model.norm.weight as I8"),
        ({}, {"model__norm__weight": None}, "lack model.norm.weight"),
    ],
)
def test_a_checkpoint_of_another_kind_is_refused(small, tuning, config, tensors, message):
    rewrite(small.root / "weights", config, **tensors)
    with pytest.raises(InputError, match=message):
        small.plan(*tuning)


def test_the_data_must_have_the_models_own_tokenizer(small, tuning):
    letters = [chr(65 + token) for token in range(38)]
    for folder, order in ((small.root / "weights", letters), (small.root, letters[::-1])):
        Tokenizer(BPE({letter: token for token, letter in enumerate(order)}, [])).save(str(folder / "tokenizer.json"))
    (small.root / "text.txt").write_text("".join(np.random.default_rng(0).choice(letters, 2000)))
    assert small.plan(*tuning, "data.tokenizer=weights", "data.vocab_size=40").manifest.arms[0].out_dim == 40
    with pytest.raises(InputError, match=r"another tokenizer: token 0 is 'A' in .*, and 'f' in the data"):
        small.plan(*tuning, "data.tokenizer=tokenizer.json", "data.vocab_size=40")


def test_an_older_checkpoints_spellings_are_read(small, tuning):
    folder = small.root / "weights"
    extras = {"lm_head__weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"]}
    extras["model__layers__0__self_attn__rotary_emb__inv_freq"] = np.ones(2, "f4")
    older = {"rope_parameters": None, "rope_theta": 400, "rope_scaling": {"type": "linear", "factor": 2}}
    rewrite(folder, older, **extras)
    assert resolve_model("llama(pretrained=weights)", root=small.root).arguments["rope_frequencies"] == (0.5, 0.025)


def test_damaged_files_and_pickles_are_refused(small, tuning, monkeypatch):
    file = small.root / "weights/model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(InputError, match=r"model.safetensors is cut short"):
        small.plan(*tuning)
    file.rename(file.with_name("pytorch_model.bin"))
    with pytest.raises(InputError, match=r"has no model.safetensors.*pickles"):
        small.plan(*tuning)
    shutil.copy(SAVED / "untied/model.safetensors.index.json", file.parent)
    with pytest.raises(InputError, match=r"lacks model-00001-of-00002.safetensors"):
        small.plan(*tuning)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(InputError, match="needs the `llm` extra"):
        small.plan(*tuning)
