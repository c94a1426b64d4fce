import math

import pytest
import torch
from tools.models import codes, loader

from trainkit import SettingsError, inspect_batch, inspect_tensor


def test_a_tensor_is_measured_over_its_finite_values():
    result = inspect_tensor(torch.tensor([[-2.0, math.nan, 3.5], [math.inf, -math.inf, 0]], requires_grad=True))
    assert (result.shape, result.dtype, result.device, result.requires_grad) == (
        [2, 3],
        "float32",
        "cpu",
        True,
    )
    assert (result.min, result.max, result.nan, result.inf) == (-2.0, 3.5, 1, 2)
    assert codes(result) == ["non-finite-values"] and "1 NaN value and 2 infinite values" in str(result)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.ones(0, 3),
        torch.tensor(7),
        torch.ones(2, dtype=torch.bool),
        torch.ones(2, dtype=torch.bfloat16),
        torch.eye(3).to_sparse(),
        torch.ones(2, device="meta"),
        torch.nn.Transformer.generate_square_subsequent_mask(4),
    ],
    ids=["empty", "scalar", "bool", "bf16", "sparse", "meta", "attention mask"],
)
def test_unusual_tensors_are_fine(tensor):
    result = inspect_tensor(tensor)
    assert result.ok and str(result).startswith(f"{result.dtype}{list(tensor.shape)}: ok")


def test_a_nested_batch_names_the_bad_field():
    batch = {
        "x": (torch.ones(2, 3), torch.tensor([1.0, math.nan])),
        "y": torch.tensor([0, 4]),
        "id": ["a", "b"],
    }
    result = inspect_batch(batch)
    assert [field.name for field in result.fields] == [
        "batch['x'][0]",
        "batch['x'][1]",
        "batch['y']",
        "batch['id']",
    ]
    assert [finding.where for finding in result.findings] == [["batch['x'][1]"]]
    assert "batch['id']" in str(result) and "batch[&#x27;id&#x27;]" in result._repr_html_()
    assert inspect_batch(next(iter(loader()))).ok


def test_the_wrong_tool_points_to_the_right_one():
    with pytest.raises(SettingsError, match="validate_data takes a loader"):
        inspect_batch(loader())
    with pytest.raises(SettingsError, match="inspect_batch takes containers"):
        inspect_tensor({"x": torch.ones(1)})
