import logging

import numpy as np
import pytest
import torch
from helpers import assert_identical
from torch import nn

from trainkit.analysis.sandbox import sandbox


def test_it_undoes_weights_attributes_lazy_layers_and_generators_even_after_an_error():
    model = nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(2))
    model.calls, weight, generator = [], model[0].weight.detach().clone(), torch.get_rng_state()
    with pytest.raises(KeyError), sandbox({"model": model}):
        model(torch.randn(3, 4)).sum().backward()
        model.calls.append(1)
        model[0].weight.data.zero_()
        raise KeyError
    assert_identical([model[0].weight, torch.get_rng_state()], [weight, generator])
    assert model.calls == [] and model[0].weight.grad is None and model[1].has_uninitialized_params()


def test_it_says_what_it_could_not_put_back(caplog):
    data = {"small": torch.zeros(10), "read": torch.zeros(100_000), "written": np.zeros(1 << 25)}
    with caplog.at_level(logging.INFO, "trainkit"), sandbox({"data": data}) as snapshot:
        data["small"] += data["read"][:10] + 1
        data["written"][:5] += 1
    assert not data["small"].any() and snapshot.unrestored() == ["data['written']"]
    assert "data['written']" in caplog.text
