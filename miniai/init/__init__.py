"""Getting a model ready to train: starting weights, LSUV, an activation with a mean of zero, and input transforms."""

from miniai.conv import conv
from miniai.init.lsuv import LSUVCB, lsuv_init
from miniai.init.memory import clean_ipython_hist, clean_mem, clean_tb
from miniai.init.transform import BatchTransformCB
from miniai.init.weights import get_model, init_orthogonal, init_weights
from miniai.layers import GeneralRelu
from miniai.plot import plot_func
from miniai.state import set_seed

__all__ = [
    "LSUVCB",
    "BatchTransformCB",
    "GeneralRelu",
    "clean_ipython_hist",
    "clean_mem",
    "clean_tb",
    "conv",
    "get_model",
    "init_orthogonal",
    "init_weights",
    "lsuv_init",
    "plot_func",
    "set_seed",
]
