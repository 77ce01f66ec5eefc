"""Reads back what each tracker holds. A reader returns a list with one `Held` for each of the tracker's runs."""

import json
import struct
from typing import NamedTuple

import mlflow
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from wandb.proto.wandb_internal_pb2 import Record


class Held(NamedTuple):
    settings: dict
    points: list
    """The step, the time and the training loss of each point, in the tracker's order and with any repeats."""
    summary: dict


def tensorboard(folder):
    found = []
    for path in {file.parent for file in folder.glob("tensorboard/**/events.*")}:
        events = EventAccumulator(str(path), {"scalars": 0}, purge_orphaned_data=False).Reload()
        if path.name == "findings":
            (text,) = events.Tensors("findings/text_summary")
            found.append(Held({}, [], {"text": text.tensor_proto.string_val[0].decode()}))
            continue
        content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
        settings = metadata.parse_session_start_info_plugin_data(content).hparams
        found.append(
            Held(
                {key: getattr(value, value.WhichOneof("kind")) for key, value in settings.items()},
                [(event.step, event.wall_time, event.value) for event in events.Scalars("train/loss")],
                {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]},
            )
        )
    return found


def mlflow_store(uri):
    client = mlflow.MlflowClient(uri)
    return [
        Held(
            run.data.params,
            [(m.step, m.timestamp / 1000, m.value) for m in client.get_metric_history(run.info.run_id, "train/loss")],
            {**run.data.metrics, **run.data.tags, "status": run.info.status},
        )
        for run in client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    ]


def wandb_records(file):
    """Yield the records of a `.wandb` file, which is a LevelDB log: blocks of 32 KiB with pieces of records."""
    content, at, record = file.read_bytes(), 7, b""
    while True:
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if at + 7 > len(content):
            return
        _, size, kind = struct.unpack_from("<IHB", content, at)
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4) and at <= len(content):  # The piece is a whole record, or its end.
            yield Record.FromString(record)
            record = b""


def wandb_offline(folder):
    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    found = []
    for file in folder.glob("wandb/offline-run-*/*.wandb"):
        settings, rows, summary = {}, [], {}
        for record in wandb_records(file):
            settings |= values(record.run.config.update) | values(record.config.update)
            rows += [values(record.history.item)] * record.HasField("history")
            summary |= values(record.summary.update)
        found.append(Held(settings, _points(rows), summary))
    return found


def wandb_online(server):
    return [
        Held(
            {key: entry["value"] for key, entry in json.loads(run["config"]).items()},
            _points(run["history"]),
            run["summary"],
        )
        for run in list(server.runs.values())
    ]


def _points(rows):
    return [(row["_step"], row["_timestamp"], row["train/loss"]) for row in rows]
