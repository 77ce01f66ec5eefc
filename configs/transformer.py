"""Does SwiGLU beat GELU in a small language model?

    scripts/actbench run configs/transformer.py --test

`actbench plan` estimates the minutes on your machine. It shows `transformer`. The text is the language reference that
ships with Python, so scores differ a little between its versions. For your own: --set data.source=book.txt
"""

import platform
from pydoc_data.topics import topics

import actbench
from actbench.store import cache_folder


def python_reference():
    """Write the reference to a file. Many topics repeat each other, and a study scores no repeated passage."""
    path = cache_folder("texts") / f"python-{platform.python_version()}.txt"
    text = "\n".join(topics.values()).encode()
    if not path.exists() or path.read_bytes() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text)
    return str(path)


def get_config():
    c = actbench.default_config()
    c.data.source = python_reference()
    c.models = ["transformer(width=32, depth=2, heads=4, hidden=128, context=32)"]
    c.activations = ["gelu", "swiglu"]
    return c
