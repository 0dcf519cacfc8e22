import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader

from miniai.datasets import collate_dict, collate_padded
from tests.datasets.tables import assert_same, noise, tables, to_tensors


def test_collate_dict_gives_the_columns_in_order():
    split = tables()["test"].with_transform(to_tensors)
    batch = next(iter(DataLoader(split, 9, collate_fn=collate_dict(split))))
    assert_same(batch, (torch.tensor(noise(9, 6, 5, seed=1))[:, None] / 255, torch.arange(9) % 3))


def test_padding_does_not_change_what_an_lstm_gives():
    lstm = nn.LSTM(2, 3, batch_first=True)
    sequences = [np.random.randn(n, 2) for n in (2, 5, 1)]
    x, lengths, y = collate_padded([(sequence, 0.5) for sequence in sequences])
    assert [(n, type(n)) for n in lengths] == [(2, int), (5, int), (1, int)]
    assert_same(y, torch.full((3,), 0.5))
    _, (last, _) = lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    torch.testing.assert_close(last[0], torch.stack([lstm(torch.tensor(s).float())[0][-1] for s in sequences]))


def test_sequence_targets_are_padded_with_what_the_loss_ignores():
    x, lengths, y = collate_padded([([1, 2], [0, 1]), ([], []), ([3], [2])], pad=9)
    assert_same(x, torch.tensor([[1, 2], [9, 9], [3, 9]]))
    assert (lengths, y.tolist()) == ([2, 0, 1], [[0, 1], [-100, -100], [2, -100]])


def test_bare_sequences():
    x, lengths = collate_padded([[1, 2], torch.tensor([3])])
    assert (x.tolist(), lengths) == ([[1, 2], [3, 0]], [2, 1])
