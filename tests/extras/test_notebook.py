"""A real Jupyter kernel displays the answers and the figures, with no magic and no import but actbench."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

ROOT = Path(__file__).parents[2]


def test_a_kernel_displays_tables_and_pictures(tmp_path):
    cells = {
        "import actbench; study = actbench.load('results/quickstart'); study": "<table>",
        "study.figure('learning')": "<img",
        "actbench.check('relu')": "relu passes",
        "actbench.pool(['results/smooth_leaky_mlp', 'results/smooth_leaky_cnn'])": "mean rank",
    }
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    sockets = Config({"KernelManager": {"transport": "ipc", "ip": str(tmp_path / "k")}})
    NotebookClient(notebook, timeout=300, config=sockets, resources={"metadata": {"path": str(ROOT)}}).execute()
    shown = [cell.outputs[-1].data for cell in notebook.cells]
    for data, expected in zip(shown, cells.values(), strict=True):
        assert expected in data["text/html"]
    assert "image/png" in shown[1]
