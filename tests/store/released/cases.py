"""The folders that past releases wrote, which `make.py` writes and the tests open.

A release's folder holds `study.py`, the data and the plugins. Beside them, each case has a folder and a JSON file of
its name. The file is that release's report of the whole study, also where the folder was stopped midway.
"""

import dataclasses
import json
import shutil
from pathlib import Path

ROOT = Path(__file__).parent


@dataclasses.dataclass(frozen=True)
class Case:
    """One folder, and how its release wrote it.

    Attributes:
        release: The commit that wrote the folder last.
        name: The folder's name.
        overrides: The `--set` arguments for the release's `study.py`.
        tested: Whether the study was scored on the test split. For a stopped study, this applies to the report only.
        killed_at: A study got SIGKILL at the end of this chunk of ten steps, counted over all its runs. A search got it
            once this many runs had finished.
        begun_as: The stopped case that the release continued, as `release/name`.
        fault: The fault, since corrected, that makes the folder's runs wrong.
        suspected: Whether the runs are right, but only tracing the user's model shows that, which a report never does.
        per_leaf: Whether the checkpoints have format 1's earlier layout, with one array per leaf. 2af94a9 reads that
            layout and no longer writes it, so `make.py` saves the release's arrays in it.
        is_search: Whether `actbench search` wrote the folder.
    """

    release: str
    name: str
    overrides: tuple[str, ...]
    tested: bool = True
    killed_at: int | None = None
    begun_as: str | None = None
    fault: str | None = None
    suspected: bool = False
    per_leaf: bool = False
    is_search: bool = False

    def __str__(self):
        return f"{self.release}/{self.name}"

    def report(self):
        return json.loads((ROOT / f"{self}.json").read_text())

    def copy_to(self, root):
        """Copy the case's folder, with its config, data and plugins, into `root`. Returns the folder's copy."""
        for file in (ROOT / self.release).iterdir():
            if file.suffix in (".py", ".npz"):
                shutil.copy(file, root)
        return shutil.copytree(ROOT / str(self), root / self.name)


FIRST = {name: tuple(each) for name, each in json.loads((ROOT / "2af94a9" / "cases.json").read_text()).items()}
PAIR = ("models=mlp(width=6, depth=1)", "activations=relu,tanh", "seeds=5,6", "probes.enabled=false")
BATCH_NORM = (*PAIR, "models=mlp(width=6, depth=1, norm=batch)")
DECAYED = (*PAIR, "plugins=models.py", "train.weight_decay=0.25")
MUON = (*PAIR, "train.optimizer=muon")
UNUSUAL = (*PAIR, "plugins=unusual.py")
STACK = ("seeds=5,6,7", "execution.packing=stacked", "execution.stack_size=4")
SEARCH = (
    *("models=mlp(width=6, depth=1)", "baselines=relu", "search.runs=14", "search.rungs=2", "search.seeds=7,8"),
    *("search.units=1", "search.unary=relu(z),tanh(z),z^2", "search.binary=z + y,z * y,z / y"),
    *("search.population=3", "search.brood=2", "search.finalists=2"),
)
RUNGS = {
    "S": {"models.width": 4},
    "M": {"models.width": 6, "train.epochs": 3},
    "L": {"models.width": 8, "train.steps": 60},
}

_CASES = (
    Case("2af94a9", "finished", FIRST["finished"]),
    Case("2af94a9", "solo", FIRST["solo"], killed_at=3),
    Case("2af94a9", "solo_per_leaf", FIRST["solo"], killed_at=3, per_leaf=True),
    Case("2af94a9", "stacked", FIRST["stacked"], killed_at=3),
    Case("2af94a9", "batch_norm", FIRST["batch_norm"], killed_at=3, fault="batch statistics"),
    Case("2af94a9", "linen_batch_norm", FIRST["linen_batch_norm"], killed_at=3, fault="batch statistics"),
    Case("2af94a9", "batch_norm_finished", BATCH_NORM, fault="batch statistics"),
    Case("2af94a9", "batch_norm_half", BATCH_NORM, killed_at=11, fault="batch statistics"),
    Case("2af94a9", "coordinates", (*PAIR, "data.source=line.npz", "train.dtype=bfloat16"), fault="coordinates"),
    Case("2af94a9", "decayed_gain", (*DECAYED, "models=two_axis_gain"), fault="weight decay"),
    Case("2af94a9", "own_model", (*DECAYED, "models=one_axis_gain"), suspected=True),
    # Both tables have a column that is constant but for rounding. The second also has a test cell of 1e38.
    Case("2af94a9", "misread_data", (*PAIR, "data.source=misread.npz"), fault="misread data"),
    Case("2af94a9", "refused_data", (*PAIR, "data.source=refused.npz"), fault="misread data"),
    # In `finished` a run diverges and the design stops at its first count of seeds. In `sequential` it goes on.
    Case(
        "de810d1",
        "finished",
        (
            *("models=mlp(width=6, depth=1)", "activations=relu,softsign(learn=True)", "profile.enabled=true"),
            *("tune.learning_rates=0.01,0.1,1", "seeds=5,6,7,8", "decision.settle_at=2,3"),
        ),
    ),
    Case(
        "de810d1",
        "sequential",
        (
            *(*PAIR, "activations=relu,softsign", "seeds=5,6,7,8,9", "decision.settle_at=2,3"),
            *("decision.metric=loss", "decision.margin=0.001"),
        ),
    ),
    Case(
        "de810d1",
        "own_recipe",
        (
            *(*PAIR, "plugins=recipe.py", "activations=relu,bent", "train.optimizer=lion(b1=0.8)"),
            *("train.loss=small_logits", "tune.learning_rates=0.01", 'tune.recipe={"train.warmup_steps": [2, 10]}'),
        ),
        tested=False,
    ),
    Case("de810d1", "ladder", (*PAIR, "train.steps=None", "train.epochs=2", f"ladder={json.dumps(RUNGS)}")),
    Case("de810d1", "matched_time", (*PAIR, "activations=relu,gelu", "budget.match=time"), tested=False),
    Case(
        "de810d1",
        "solo",
        ("models=mlp(width=6, depth=2, dropout=0.2)", "activations=prelu", "train.weight_decay=0.1", "train.clip=1"),
        killed_at=3,
    ),
    Case("de810d1", "stacked", ("models=mlp(width=7, depth=1)", "activations=swiglu", *STACK), killed_at=3),
    Case("de810d1", "solo_plugin", ("models=mlp(width=6, depth=1)", "activations=softsign(learn=True)"), killed_at=3),
    Case("de810d1", "batch_norm", BATCH_NORM),
    Case("de810d1", "batch_norm_kept", BATCH_NORM, begun_as="2af94a9/batch_norm_half", fault="batch statistics"),
    Case("de810d1", "muon", MUON),
    Case(
        "de810d1",
        "muon_fused",
        (*MUON, "data.source=signals.npz", "models=vit(width=4, depth=1, heads=1, hidden=4, init=gpt2)"),
        fault="fused matrix",
    ),
    Case("de810d1", "muon_experts", (*MUON, *UNUSUAL, "models=experts"), fault="experts"),
    Case("de810d1", "muon_own_model", (*MUON, *UNUSUAL, "models=plain"), tested=False, suspected=True),
    # Only the gated arm is wrong: its steps were matched by FLOPs that left out the experts.
    Case(
        "de810d1",
        "ragged_flops",
        (*UNUSUAL, "models=experts", "activations=relu,swiglu", "budget.match=flops", "budget.adjust=steps"),
        fault="FLOPs",
    ),
    Case("de810d1", "callback", (*PAIR, "plugins=host.py", "activations=relu,capped"), tested=False, suspected=True),
    Case("de810d1", "search", SEARCH, tested=False, is_search=True),
    Case("de810d1", "search_stopped", SEARCH, tested=False, killed_at=5, is_search=True),
)
CASES = {str(case): case for case in _CASES}
