"""This package writes activations and trained Llamas for PyTorch. Only `modules.built` imports PyTorch.

`tracing`, with `axes` and `variables`, turns an activation's jaxpr into a `graph` of PyTorch operations, which
`printing` writes as a module's source. `modules` does that for a spelling or for the sites of a trained run. `llama`
and `tokenizer` write a folder for `transformers`.
"""
