"""Typed results: what a study folder holds."""

from actbench.records.base import Record, digest
from actbench.records.looks import Look, OtherLook, TestedArm
from actbench.records.manifest import FORMAT_VERSION, Arm, DataSummary, GroupKey, Manifest, Part, Shape, Trial
from actbench.records.runs import (
    DIVERGENCE_FACTOR,
    SPIKE_FACTOR,
    Curves,
    Environment,
    Probes,
    RunRecord,
    Scores,
    SiteProbe,
    TestRecord,
)
from actbench.records.spec import Computation, RunSpec
from actbench.records.study import Cost, Profile, Study

__all__ = [
    "DIVERGENCE_FACTOR",
    "FORMAT_VERSION",
    "SPIKE_FACTOR",
    "Arm",
    "Computation",
    "Cost",
    "Curves",
    "DataSummary",
    "Environment",
    "GroupKey",
    "Look",
    "Manifest",
    "OtherLook",
    "Part",
    "Probes",
    "Profile",
    "Record",
    "RunRecord",
    "RunSpec",
    "Scores",
    "Shape",
    "SiteProbe",
    "Study",
    "TestRecord",
    "TestedArm",
    "Trial",
    "digest",
]
