"""A config that names only its data, model and activations ends with one command and one look.

The runs are short, to keep the tests quick. `scripts/benchmarks/estimates.py` runs a config at its full length.
"""

import json
from pydoc_data.topics import topics

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image, load_wine

import actbench

pytestmark = pytest.mark.slow


def table(folder):
    load_wine(as_frame=True).frame.to_csv(folder / "wine.csv", index=False)
    return {"source": str(folder / "wine.csv"), "target": "target"}, "mlp(width=16)"


def digits(folder):
    return {"source": "digits"}, "cnn(width=10, depth=1)"


def picture(folder):
    Image.fromarray(np.ascontiguousarray(load_sample_image("flower.jpg")[::8, ::8])).save(folder / "flower.png")
    return {"source": str(folder / "flower.png")}, "mlp(width=32)"


def text(folder):
    (folder / "book.txt").write_text("\n".join(topics.values())[:60_000], encoding="utf-8")
    return {"source": str(folder / "book.txt")}, "llama(width=16, depth=1, heads=2, context=16)"


@pytest.mark.parametrize("make", [table, digits, picture, text])
def test_a_study_ends_with_a_finding_or_says_what_it_lacks(make, tmp_path):
    c = actbench.default_config()
    data, model = make(tmp_path)
    c.data.update(data)
    c.models, c.activations, c.train.steps = [model], ["gelu", "swiglu"], 60
    report = json.loads(actbench.run(c, tmp_path / "out", test=True).report("json"))
    (decision,) = report["decisions"]
    assert (report["complete"], report["test_looks"], decision["standing"]) == (True, 1, "confirmatory")
    assert decision["finding"] != "too costly"
    assert decision["finding"] != "unsettled" or decision["stop"] in ("cap", "test split")
    assert json.loads(actbench.run(c, tmp_path / "out", test=True).report("json")) == report
