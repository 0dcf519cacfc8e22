"""Learning-rate schedules, optimizers and parameter groups."""

from miniai.sgd.adabound import AdaBound
from miniai.sgd.cycles import LinearDecayCB, OneCycleCB
from miniai.sgd.groups import fused, grouped, param_groups
from miniai.sgd.muon import Muon
from miniai.sgd.recorder import HasLearnCB, RecorderCB
from miniai.sgd.schedules import BaseSchedCB, BatchSchedCB, EpochSchedCB, steps_in_fit

__all__ = [
    "AdaBound",
    "BaseSchedCB",
    "BatchSchedCB",
    "EpochSchedCB",
    "HasLearnCB",
    "LinearDecayCB",
    "Muon",
    "OneCycleCB",
    "RecorderCB",
    "fused",
    "grouped",
    "param_groups",
    "steps_in_fit",
]
