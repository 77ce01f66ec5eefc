"""Llamas that `save_pretrained` wrote, loaded by `transformers` and scored by lm-eval, beside actbench's own logits."""

import json

import datasets
import huggingface_hub
import jax
import lm_eval
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from scipy import special

import actbench
from actbench.config import load_config
from actbench.data import load_dataset
from actbench.models import Network
from actbench.torch_export.llama import Llama
from actbench.torch_export.tokenizer import exported
from tests.models.building import model_config
from tests.torch_export.speeches import SAVED, sentences, trained_llama

pytestmark = pytest.mark.usefixtures("quick_compilation")
TOKENS = np.random.default_rng(0).integers(40, size=(2, 12))
SIZES = "width=16, depth=2, heads=4, kv_heads=2, hidden=24, context=12, rope_base=50, norm_epsilon=0.01"
OWN = "ActbenchLlamaForCausalLM"


@pytest.fixture(scope="module", autouse=True)
def private_caches(tmp_path_factory):
    """`datasets` keeps its rows in a cache of the test's own, and nothing asks the Hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        yield


def loaded(folder, **options):
    """Only a folder with code is trusted, and every weight must find its place."""
    trust = (folder / "activation.py").exists()
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=trust, output_loading_info=True, **options
    )
    assert not any(found.values()), found
    return model


def logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.float().numpy()


@pytest.mark.parametrize(
    ("model", "activation", "architecture"),
    [
        (f"{SIZES}, tied=True", "swiglu", "LlamaForCausalLM"),
        (f"{SIZES}, tied=False, bias=True, head_width=6, dropout=0.1", "gated(gelu_tanh)", "LlamaForCausalLM"),
        (f"{SIZES}, bias=True, base_width=8", "swiglu", "LlamaForCausalLM"),
        (f"{SIZES}, qk_norm=True, norm=layer, bias=True, base_width=8", "gelu", OWN),
        (f"{SIZES}, bias=True", "relu2", "ArceeForCausalLM"),
        (f"{SIZES}, qk_norm=True", "geglu", "Qwen3ForCausalLM"),
        (f"pretrained={str(SAVED / 'untied')!r}, context=12", "swiglu", "LlamaForCausalLM"),
        (f"pretrained={str(SAVED / 'untied')!r}, context=12", "gated(swish(learn=True))", OWN),
        (f"{SIZES}, qk_norm=True, bias=True, norm=layer", "xielu(per_channel=True)", OWN),
        (f"{SIZES}, tied=False, norm=none, rope_frequencies=[0.9, 0.2]", "clamped_swiglu(limit=1)", OWN),
        ("width=10, depth=1, heads=3, head_width=4, hidden=8, context=12", "leaky_relu(alpha=0.2)", OWN),
    ],
)
def test_transformers_gives_the_logits_of_actbench(tmp_path, model, activation, architecture):
    """Every array is random and large, gains and knobs too, so that a mistake in any of them shows."""
    network, rng = Network(model_config(f"llama({model})", activation, (12,), 40)), np.random.default_rng(1)
    weights = jax.jit(network.init)(jax.random.key(0), network.model_config.hyperparameters())
    params = network.map_params(lambda leaf: np.float32(rng.normal(len(leaf.shape) == 1, 0.3, leaf.shape) / 1.5))
    weights = weights._replace(params=params)
    Llama(network, weights).write(tmp_path, None, "a test")
    theirs, ours = loaded(tmp_path), np.asarray(jax.jit(network.apply)(weights, TOKENS)[0])
    assert type(theirs).__name__ == architecture
    np.testing.assert_allclose(logits(theirs, TOKENS), ours, atol=2e-5 * np.abs(ours).max())

    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = theirs.generate(torch.tensor(TOKENS[:, :6]), use_cache=True, **options)
    ours = np.asarray(jax.jit(network.apply)(weights, generated.sequences.numpy())[0])[:, 5:-1]
    np.testing.assert_allclose(torch.stack(generated.logits, 1), ours, atol=2e-5 * np.abs(ours).max())


@pytest.fixture(scope="module")
def xielu(tmp_path_factory):
    """A trained Llama with xIELU and a BPE: its Flax module, and the folder that was written for it."""
    root = tmp_path_factory.mktemp("xielu")
    results, run = trained_llama(root, "xielu")
    results.save_pretrained(run, root / "saved")
    return jax.jit(results.model(run).__call__), root / "saved"


def test_a_trained_llama_with_xielu_loads_in_any_dtype_and_saves_again(xielu, tmp_path):
    ours, folder = xielu
    model = loaded(folder)
    np.testing.assert_allclose(logits(model, TOKENS), ours(TOKENS), atol=1e-5)
    halved = loaded(folder, dtype=torch.bfloat16)
    assert halved.model.layers[0].mlp.activation.raw_p.dtype == torch.float32
    np.testing.assert_allclose(logits(halved, TOKENS), ours(TOKENS), atol=0.1)
    model(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(logits(loaded(tmp_path), TOKENS), logits(model, TOKENS))


def test_nothing_loads_it_as_a_stock_llama(xielu):
    with pytest.raises(ValueError, match="trust_remote_code"):
        transformers.AutoModelForCausalLM.from_pretrained(xielu[1], trust_remote_code=False)
    with pytest.raises(KeyError, match=r"activation\.py"):
        transformers.LlamaForCausalLM.from_pretrained(xielu[1])


def test_lm_eval_gives_the_log_likelihoods_of_actbench(xielu, tmp_path):
    ours, folder = xielu
    texts = [" ".join(sentence.split()[:5]) for sentence in sentences(4, seed=9)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    model = HFLM(str(folder), trust_remote_code=True, device="cpu", batch_size=2)
    found = lm_eval.simple_evaluate(model, tasks=[task], task_manager=TaskManager(include_defaults=False))

    own, total = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), 0.0
    for text in texts:
        tokens = [own.token_to_id("<|endoftext|>"), *own.encode(text).ids]
        padded = np.pad(tokens, (0, 16 - len(tokens)))[None]
        chances = special.log_softmax(np.asarray(ours(padded), np.float64)[0], -1)
        total -= chances[range(len(tokens) - 1), tokens[1:]].sum()
    expected = total / np.log(2) / len("".join(texts).encode())
    assert found["results"]["local"]["bits_per_byte,none"] == pytest.approx(expected, rel=1e-5)


def framed(path):
    """A tokenizer that puts a token on each side of a text, and is saved to truncate."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=80, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator(["\n".join(sentences(50))], trainer)
    marks = [("<s>", 1), ("</s>", 2)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", special_tokens=marks)
    tokenizer.enable_truncation(4)
    tokenizer.save(str(path))


@pytest.mark.parametrize("name", ["bytes", "bpe(vocab=300)", "own.json", None])
def test_the_tokenizer_gives_the_tokens_that_were_trained_on(tmp_path, name):
    text = "\n".join(sentences(400))
    (tmp_path / "all.txt").write_text(text, "utf-8")
    framed(tmp_path / "own.json")
    config = actbench.default_config()
    config.data.source, config.data.tokenizer = "all.txt", name
    dataset = load_dataset(load_config(config).settings.data, tmp_path)
    for file, content in exported(dataset).files(1000).items():
        (tmp_path / file).write_text(content, "utf-8")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)

    prompt = "\n".join(sentences(400)[:6])
    tokens = theirs(prompt)["input_ids"]
    starts = [theirs.bos_token_id] * (name in ("bytes", "bpe(vocab=300)"))
    trained_on = dataset.training.train.x if name is None else dataset.training.tokens.windows(np.array([0]), 500)[0]
    assert starts + tokens[:-1] == trained_on[: len(starts + tokens) - 1].tolist()
    assert tokens[-1] != theirs.eos_token_id
    assert theirs.decode(tokens, skip_special_tokens=True) == prompt
    assert len(theirs) <= dataset.training.task.out_dim
    assert theirs.eos_token_id is not None
    if name is None:
        with pytest.raises(Exception, match="a character that the training text lacks"):
            theirs("\N{SNOWMAN}")
