"""TF32 goes off and comes back, whichever of torch's switches the user has set. A CPU build has them all."""

import pytest
import torch
from processes import Process
from torch import backends

from trainkit.analysis.tf32 import allows_tf32, without_tf32

CUDA, CPU = torch.device("cuda"), torch.device("cpu")
OPERATIONS = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
OLD_FLAGS = [
    torch.get_float32_matmul_precision,
    lambda: backends.cuda.matmul.allow_tf32,
    lambda: backends.cudnn.allow_tf32,
]
SETTINGS = {
    "nothing": [],
    "old flags": [(backends.cuda.matmul, "allow_tf32", True), (backends.cudnn, "allow_tf32", True)],
    "old flag off": [(backends.cudnn, "allow_tf32", False)],
    "medium": [],
    "generic": [(backends, "fp32_precision", "tf32")],
    "back end": [(backends.cudnn, "fp32_precision", "tf32")],
    "operations": [(backends.cuda.matmul, "fp32_precision", "tf32"), (backends.cudnn.rnn, "fp32_precision", "ieee")],
    "both kinds": [(backends.cudnn, "allow_tf32", True), (backends.cudnn.conv, "fp32_precision", "ieee")],
}


def readings():
    found = [each.fp32_precision for each in (backends, backends.cudnn, *OPERATIONS)]
    for read in OLD_FLAGS:
        try:
            found.append(read())
        except RuntimeError:
            found.append("the two kinds disagree")
    return found


def state():
    """Also what each would be under another generic setting, which shows whether it has a value of its own."""
    generic, found = backends.fp32_precision, []
    for value in ("ieee", "tf32", "none", generic):
        backends.fp32_precision = value
        found.append(readings())
    return found


def off_and_back(name):
    for owner, switch, value in SETTINGS[name]:
        setattr(owner, switch, value)
    if name == "medium":
        torch.set_float32_matmul_precision(name)
    before = state()
    with without_tf32():
        assert not allows_tf32(CUDA) and not allows_tf32(CPU)
        assert torch.get_float32_matmul_precision() == "highest" and not backends.cuda.matmul.allow_tf32
        if name in ("old flags", "both kinds"):
            assert not backends.cudnn.allow_tf32
    return before, state(), allows_tf32(CUDA)


@pytest.mark.parametrize("name", SETTINGS)
def test_every_switch_comes_back(name):
    before, after, is_allowed = Process(off_and_back, name).wait().result  # some first values cannot be set again
    assert before == after
    assert is_allowed == (name != "old flag off")
