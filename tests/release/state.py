"""A trainer's state in plain values, through the public surface alone, so that any release can give it."""

import torch


def plain(value):
    """Floats are in hexadecimal, so that equal means bit for bit."""
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), plain(value.tolist())]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.hex() if isinstance(value, float) else value


def state_of(trainer):
    callbacks = [callback for callback in trainer.callbacks if hasattr(callback, "state_dict")]
    return {
        "model": plain(trainer.model.state_dict()),
        "optimizer": plain(trainer.optimizer.state_dict()["state"]),
        "lr": plain(trainer.scheduler.get_last_lr()),
        "callbacks": [plain(callback.state_dict()) for callback in callbacks],
    }
