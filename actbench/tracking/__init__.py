"""Sends a study's curves, settings and findings to TensorBoard, W&B and MLflow, as `track.to` asks.

Runs know of no tracker: they log their curves in the study folder (`store.curves`). For each tracker, the command
starts one follower process (`driver`), which reads the folder as public runs (`runs`) and sends what the tracker lacks
(`follower`). A client that fails, hangs or keeps global state therefore touches neither training nor a user's own runs.
"""
