"""Do SwiGLU or squared ReLU beat GELU in a Llama of 114 million parameters, trained on FineWeb?

    ACTBENCH_EXTRAS=forecast scripts/actbench plan configs/llama_fineweb.py --on h100x8  # needs no GPU and no data
    ACTBENCH_EXTRAS=cuda scripts/actbench run configs/llama_fineweb.py

Not run: it is sized for an accelerator, and has no measured time or result. Each run takes 20 tokens per
parameter, which is 2.3 billion. For a first look: --set train.tokens_per_param=2 --set tune.learning_rates=
Data: modded-nanogpt's shards of FineWeb in GPT-2's tokens. These commands fetch 29 to train on and one to validate on,
6 GB in all. The test split is the end of the last training shard.

    scripts/setup
    .venv/bin/hf download kjj0/fineweb10B-gpt2 --repo-type dataset --local-dir data/fineweb \\
        --include "fineweb_val_*" --include "fineweb_train_0000[012]?.bin"
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "../data/fineweb/fineweb_*.bin"
    c.data.vocab_size = 50304  # GPT-2's tokens, padded to a multiple of 128.
    c.models = ["llama(width=768, depth=12, heads=12, kv_heads=4, hidden=3072, context=1024, qk_norm=True)"]
    c.activations = ["gelu", "relu2", "swiglu"]
    c.train.tokens_per_param = 20
    c.train.batch_size = 256
    c.train.accumulate = 8
    c.train.dtype = "bfloat16"
    c.tune.learning_rates = [1.5e-3, 3e-3, 6e-3]
    c.seeds = [100, 101, 102]
    return c
