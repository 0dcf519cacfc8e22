"""Going faster: mixed precision, compilation, CUDA graphs and several processes."""

from miniai.accel.accelerate import AccelerateCB
from miniai.accel.compile import CompileCB
from miniai.accel.cudagraph import CudaGraphCB
from miniai.accel.distributed import DistributedCB
from miniai.accel.precision import MixedPrecision
from miniai.accel.world import join_world
from miniai.replay import graph_safe, hand_over

__all__ = [
    "AccelerateCB",
    "CompileCB",
    "CudaGraphCB",
    "DistributedCB",
    "MixedPrecision",
    "graph_safe",
    "hand_over",
    "join_world",
]
