from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from miniai import DataLoaders, HardExamplesCB, Learner
from tests.helpers import On, blob_loaders, loaders, mlp

# A model that passes its input on gets the rows below 40 wrong and the others right. The last column is the row.
ROWS = torch.arange(400.0)
DATA = torch.stack([torch.where(ROWS < 40, -5.0, 5.0), torch.zeros(400), ROWS], 1), torch.zeros(400, dtype=torch.long)


def rows_by_epoch(dls, share):
    model, seen = nn.Linear(3, 2, bias=False), [Counter(), Counter(), Counter()]
    nn.init.eye_(model.weight)
    note = On(after_batch=lambda learn: seen[learn.epoch].update(learn.batch[0][:, 2].long().tolist()))
    Learner(model, dls, F.cross_entropy, 0.0, [HardExamplesCB(share), note]).fit(3, valid=False)
    return seen


@pytest.mark.parametrize(("share", "repeats"), [(0.5, 2), (0.25, 4), (1.0, 1)])
def test_after_one_plain_epoch_hard_rows_are_repeated_in_epochs_of_the_same_size(share, repeats):
    first, *later = rows_by_epoch(DataLoaders.from_tensors(DATA, DATA, 32), share)
    assert first == Counter(range(400))
    for seen in later:
        assert seen.total() == 400 and max(seen.values()) == repeats
        assert sum(seen[row] for row in range(40)) >= 0.95 * 40 * repeats


def test_rows_that_the_users_sampler_leaves_out_stay_out():
    loader = DataLoader(TensorDataset(*DATA), 32, sampler=SubsetRandomSampler(range(20, 300)))
    assert set(sum(rows_by_epoch(loaders(loader), 0.5), Counter())) == set(range(20, 300))


def test_what_it_cannot_work_with_is_named():
    with pytest.raises(TypeError, match="batch_sampler"):
        Learner(mlp(), blob_loaders(), F.cross_entropy, cbs=HardExamplesCB()).fit()
    with pytest.raises(TypeError, match="needs a classifier"):
        Learner(nn.Linear(3, 3), DataLoaders.from_tensors([DATA[0]] * 2, None, 32), cbs=HardExamplesCB()).fit()
