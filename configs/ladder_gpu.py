"""Which feed-forward activation should a Llama use? These rungs go on from those of ladder.py.

    ACTBENCH_EXTRAS=cuda scripts/actbench run configs/ladder_gpu.py --test

Not run: it is sized for an accelerator, and has no measured time or result.
Data: as for ladder.py. The largest rung passes over it twice.
"""

import runpy
from pathlib import Path

SMALLER = runpy.run_path(str(Path(__file__).with_name("ladder.py")))


def get_config():
    c, rung = SMALLER["get_config"](), SMALLER["rung"]
    c.models = ["llama(depth=3, head_width=32, context=256, qk_norm=True)"]
    c.ladder = {
        "A": rung(width=64, hidden=264, steps=400, rate=1e-2, seeds=4) | {"models.heads": 2},
        "B": rung(width=96, hidden=384, steps=680, rate=1e-2, seeds=4) | {"models.heads": 3},
        "C": rung(width=128, hidden=528, steps=1400, rate=5e-3, seeds=4) | {"models.heads": 4},
        "D": rung(width=192, hidden=768, steps=2400, rate=5e-3, seeds=4) | {"models.heads": 6},
    }
    c.train.batch_size = 32
    c.train.dtype = "bfloat16"
    c.train.eval_examples = 128
    c.tune.learning_rates = [2.5e-3, 5e-3, 1e-2, 2e-2]
    c.seeds = list(range(100, 104))
    return c
