import gc
import weakref

import torch
from torch import nn

from trainkit.analysis.recorder import ModuleRecorder, Recorder


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.drop = nn.Linear(4, 4), nn.Dropout(0.5)

    def forward(self, x):
        return x + self.inner(self.drop(x).float()).relu()


def test_each_operation_has_its_module_line_shapes_and_inputs():
    model, x = Net().eval(), torch.randn(2, 4)
    with ModuleRecorder(model, {"x": x}) as recorder:
        output = model(x)
    assert torch.equal(output, model(x))
    dropout, linear, relu, add = recorder.ops  # the cast did nothing
    assert [(op.name, op.place.module, op.shape) for op in recorder.ops] == [
        ("dropout", "drop", (2, 4)),
        ("linear", "inner", (2, 4)),
        ("relu", "", (2, 4)),
        ("add", "", (2, 4)),
    ]
    assert {op.place.source for op in recorder.ops} == {"return x + self.inner(self.drop(x).float()).relu()"}
    assert [source.label for source in linear.inputs[1:]] == ["inner.weight", "inner.bias"]
    assert add.inputs == [dropout.inputs[0], relu] and add.fields == {"x"} and not dropout.learned
    assert [(call.path, call.shapes) for call in recorder.calls] == [(p, [(2, 4)]) for p in ("", "drop", "inner")]


def test_it_keeps_values_only_on_request():
    class Keeping(Recorder):
        keeps_values = True

    for kind in (Recorder, Keeping):
        with kind(nn.Identity()) as recorder:
            hidden = torch.ones(3).exp()
            hidden.sum()
        kept = weakref.ref(hidden)
        del hidden
        gc.collect()
        assert (kept() is not None) == (kind is Keeping) and len(recorder.ops) == 3


def test_in_backward_it_knows_whose_gradient_a_kernel_computes():
    class Gradients(Recorder):
        follows_kernels = True

        def kernel(self, function, args, kwargs):
            if self.in_backward and self.current:
                order.append(self.current.name)
            return function(*args, **kwargs)

    order, x = [], torch.ones(3, requires_grad=True)
    with Gradients(nn.Identity()):
        x.sqrt().sin().sum().backward()
    assert list(dict.fromkeys(order)) == ["sum", "sin", "sqrt"]
