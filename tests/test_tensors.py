from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from miniai.tensors import count_samples, from_numpy, listify, to_cpu, to_device, to_numpy

Batch = namedtuple("Batch", "inputs name nothing")


def test_a_nest_keeps_its_types_and_other_leaves_on_the_device():
    batch = Batch(OrderedDict(a=[torch.ones(2)], b=defaultdict(list, c=(torch.ones(1), 3))), "text", None)
    moved = to_device(batch, "meta")
    assert type(moved) is Batch and moved[1:] == ("text", None) and type(moved.inputs) is OrderedDict
    assert moved.inputs["a"][0].is_meta and moved.inputs["b"]["c"][0].is_meta and moved.inputs["b"]["c"][1] == 3
    assert moved.inputs["b"].default_factory is list and batch.inputs["a"][0].is_cpu


def test_a_packed_sequence_moves_whole_with_its_sizes_on_the_cpu():
    moved = to_device((pack_sequence([torch.ones(1), torch.ones(3)], enforce_sorted=False),), "meta")[0]
    assert type(moved) is PackedSequence and moved.data.is_meta and moved.batch_sizes.is_cpu


def test_to_cpu_detaches_and_widens_only_half_types():
    dtypes = [torch.float16, torch.bfloat16, torch.float64]
    out = to_cpu({"x": [torch.ones(1, dtype=dtype, requires_grad=True) for dtype in dtypes]})["x"]
    assert [t.dtype for t in out] == [torch.float32, torch.float32, torch.float64]
    assert not any(t.requires_grad for t in out)


def test_numpy_round_trip():
    array = np.arange(6.0).reshape(2, 3)[::-1]
    floats, integers = from_numpy((array, np.arange(3, dtype=">i4")))
    assert floats.dtype == torch.float32 and integers.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(to_numpy([floats.bfloat16().requires_grad_()])[0], array)


def test_listify():
    assert [listify(x) for x in (None, "ab", (1, 2), range(2), {1: 2})] == [[], ["ab"], [1, 2], [0, 1], [{1: 2}]]
    assert listify(5, like="abc") == listify([5], like=3) == [5, 5, 5]
    with pytest.raises(ValueError, match="2 items to a length of 3"):
        listify([1, 2], like=3)


@pytest.mark.parametrize(
    ("batch", "n_inp", "count"),
    [
        ((torch.ones(7, 3), torch.ones(3)), 1, 3),
        ((torch.ones(2), torch.ones(9), torch.ones(4)), 2, 4),
        ((torch.ones(5, 2), None), 1, 5),
        (torch.ones(6, 2), 1, 6),
        ({"labels": torch.ones(3), "ids": torch.ones(8, 3)}, 1, 3),
        ((pack_sequence([torch.ones(4), torch.ones(2)]),), 1, 2),
        (([torch.ones(3, 8, 8)] * 2, [{"boxes": torch.ones(5, 4)}] * 2), 1, 2),
        ((torch.ones(3), ["a", "b", "c"]), 1, 3),
    ],
)
def test_the_sample_count_is_the_targets_else_the_first_inputs(batch, n_inp, count):
    assert count_samples(batch, n_inp) == count
