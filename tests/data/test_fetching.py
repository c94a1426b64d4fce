"""The quick way to collate a batch gives what torch's gives."""

from collections import namedtuple
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from trainkit.data import Batch
from trainkit.data.fetching import Fetcher

Pair = namedtuple("Pair", "x y")
X = torch.arange(6.0).view(2, 3)


def fetched(*samples):
    return Fetcher(samples, default_collate, True, 0, "train/fetch")[Batch(0, 0, list(range(len(samples))))]


@pytest.mark.parametrize(
    "sample", [(X, torch.tensor(1)), (X.T, 1, 0.5, "name"), (np.ones(2), {"y": X}, (X, 2)), Pair(X, 1), [X, X], X, ()]
)
def test_a_batch_is_that_of_default_collate(sample):
    ours, theirs = fetched(sample, sample).data, default_collate([sample, sample])
    assert repr(ours) == repr(theirs) and tree_flatten(ours)[1] == tree_flatten(theirs)[1]


@pytest.mark.parametrize("samples", [[(X, 1), (X.T, 1)], [(X, 1), (X,)], [(X.to_sparse(),)] * 2, [(X, None)] * 2])
def test_so_is_its_error(samples):
    with pytest.raises((RuntimeError, TypeError)) as expected:
        default_collate(samples)
    assert repr(fetched(*samples).error) == repr(expected.value)


def test_a_users_own_rule_for_tensors_is_kept():
    with mock.patch.dict(default_collate_fn_map, {torch.Tensor: lambda batch, **_: len(batch)}):
        assert fetched((X,), (X,)).data == [2]
