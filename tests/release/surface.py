"""The public surface in plain values. surface.json is what the release gave."""

import dataclasses
import inspect
from importlib import import_module

import trainkit

# Besides trainkit's own names: these are importable by path, or are what its functions return.
MODULES = {
    "trainkit.callbacks": ["Run"],
    "trainkit.config": ["CheckpointConfig", "ChecksConfig", "Config", "Section"],
    "trainkit.debug_trainer": ["DebugTrainer"],
    "trainkit.findings": [
        "Finding",
        "Interrupted",
        "PreflightError",
        "Report",
        "SettingsError",
        "Stage",
        "TrainingFailure",
    ],
    "trainkit.run": ["main"],
    "trainkit.trainer": ["Trainer"],
}


def parameters(function):
    """Each parameter's name, kind and default. A private one keeps only its place."""
    found = inspect.signature(function).parameters.values()
    listed = [None if p.name[0] == "_" else [p.name, p.kind.name, _default(p.default)] for p in found]
    while listed and listed[-1] is None:
        listed.pop()
    return listed


def _default(value):
    return "required" if value is inspect.Parameter.empty else repr(value)


def members(kind):
    """A class's public methods with their parameters, and its public fields and properties."""
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("trainkit")]
    names = [name for base in ours for name in vars(base) if name[0] != "_"]
    names += [f.name for f in dataclasses.fields(kind) if f.name[0] != "_"] if dataclasses.is_dataclass(kind) else []
    found = {name: getattr(kind, name, None) for name in sorted(names)}
    return {name: parameters(member) if inspect.isroutine(member) else [] for name, member in found.items()}


def describe(value):
    if not inspect.isclass(value):
        return {"()": parameters(value)}
    bases = {f"is {base.__name__}": [] for base in value.__mro__[1:] if base.__name__[0] != "_" and base is not object}
    return {"()": parameters(value.__init__), **bases, **members(value)}


def signatures():
    homes = {"trainkit": trainkit.__all__, **MODULES}
    return {f"{home}.{name}": describe(getattr(import_module(home), name)) for home in homes for name in homes[home]}


def results():
    """The public members of what the trainer and each tool return."""
    import torch
    from helpers import linear

    trainer, x, y = linear(), torch.randn(8, 4), torch.arange(8) % 3
    model, optimizer, loader = trainer.model, trainer.optimizer, [(x, y)]
    with trainkit.shape() as shapes:
        model(x)
    returned = {
        "history": trainer.history,
        "watch": trainkit.watch(model, optimizer),
        "shape": shapes,
        "summary": trainkit.summary(model, x),
        "visualize_model": trainkit.visualize_model(model, (1, 4)),
        "inspect_tensor": trainkit.inspect_tensor(x),
        "inspect_batch": trainkit.inspect_batch((x, y)),
        "validate_model": trainkit.validate_model(model),
        "validate_data": trainkit.validate_data(loader),
        "verify_step": trainkit.verify_step(model, optimizer, torch.nn.CrossEntropyLoss(), x, y),
        "check_gradients": trainkit.check_gradients(model),
        "check_dead_neurons": trainkit.check_dead_neurons(torch.nn.Sequential(model, torch.nn.ReLU()), x),
        "check_flow": trainkit.check_flow(trainer),
        "overfit": trainkit.overfit(trainer),
        "profile_training": trainkit.profile_training(trainer, 1),
        "profile_memory": trainkit.profile_memory(model, loader),
        "memory_report": trainkit.memory_report(),
    }
    for name, result in list(returned.items()):  # and the rows of their tables
        for field in dataclasses.fields(result) if dataclasses.is_dataclass(result) else ():
            rows = getattr(result, field.name)
            if field.name != "findings" and isinstance(rows, list) and rows and dataclasses.is_dataclass(rows[0]):
                returned[f"{name}.{field.name}"] = rows[0]
    return {name: members(type(result)) for name, result in returned.items()}
