"""Studies that the report tests share."""

from dataclasses import replace

from scripts.support.synthetic import BASE, CLOSE, STRONG, Fake, edited, make_study, with_data, without

RELU, WINNER, NEAR = Fake("relu", BASE, baseline=True), Fake("strong", STRONG), Fake("near(learn=True)", CLOSE)
PLAIN = make_study(RELU, WINNER, NEAR, tested=True)
NAMES = ("R&D <b> 5%", "a_b", "=1+1", "[x](y) | *z* `w`", r"$\frac{1}$ ~^#", "<script>alert(1)</script>", "- é ψ 中")
_NAMED = [Fake(name, CLOSE if index else BASE, baseline=not index) for index, name in enumerate(NAMES)]
ODD_NAMES = make_study(
    *_NAMED, *(replace(fake, ablation=NAMES[2]) for fake in _NAMED[:2]), tested=True, data={"source": NAMES[0]}
)


def _unscored():
    study = with_data(make_study(RELU, WINNER, tuned=False), n_val=0, constant_val=None)
    for run_id, run in study.runs.items():
        study = edited(study, run_id, val=None, initial_val=None, curves=run.curves.model_copy(update={"val": {}}))
    return study


AWKWARD = {
    "one seed": make_study(Fake("a", (0.5,), True), Fake("b", (0.6,)), tested=True),
    "zero variance": make_study(Fake("a", (0.5,) * 3, True), Fake("b", (0.5,) * 3), decision={"metric": "loss"}),
    "always diverged": make_study(*(Fake(name, (None,) * 3, name == "a", tuning=(None,) * 3) for name in "ab")),
    "missing pairs": without(PLAIN, *(PLAIN.manifest.arms[0].trials[1].run_id(seed) for seed in (100, 101, 102, 103))),
    "nothing finished": replace(make_study(RELU, WINNER), runs={}, profile=None),
    "no candidate": make_study(RELU),
    "no validation split": _unscored(),
}
