"""The Trainer of Transformers."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from trainkit.attach.frameworks.adapter import Adapter, Parts, Plan, StepFn, Unsupported, nothing
from trainkit.attach.steps import inner_optimizer
from trainkit.attach.taps import replaced
from trainkit.data import generators_kept, length
from trainkit.engine import plateau_in, unwrap
from trainkit.preflight.rates import Span


class TransformersAdapter(Adapter):
    wording: ClassVar[Mapping[str, str]] = {"clip_norm": "max_grad_norm", "drop_last": "dataloader_drop_last"}

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer, unwrap(trainer.model)[0], trainer.args.device, [inner_optimizer(trainer.optimizer)])

    def require_whole_model(self) -> None:
        if (kind := self.trainer.accelerator.distributed_type.value) not in ("NO", "MULTI_CPU", "MULTI_GPU"):
            raise Unsupported(f"{kind} is not supported")
        if any("fsdp" in type(module).__module__ for module in self.model.modules()):
            raise Unsupported("FSDP is not supported")
        if any(word in str(self.trainer.args.optim).lower() for word in ("lomo", "layerwise")):
            raise Unsupported("its optimizer updates during the backward pass")

    def plan(self) -> Plan:
        trainer, args, state = self.trainer, self.trainer.args, self.trainer.state
        with generators_kept(self.device):  # a sampler may draw an epoch to learn its length
            batches = length(trainer.callback_handler.train_dataloader)
        per_epoch = math.ceil(batches / args.gradient_accumulation_steps) if batches else None
        settings = {
            "accumulate": args.gradient_accumulation_steps,
            "clip_norm": args.max_grad_norm if 0 < (args.max_grad_norm or 0) < math.inf else None,
            "precision": "bf16" if args.bf16 else "fp16" if trainer.accelerator.scaler is not None else "no",
            "weighting": "count" if self._counts_items else "batch",
            "epochs": None if args.max_steps > 0 else state.num_train_epochs,
            "max_steps": state.max_steps,
        }
        epochs_done = state.global_step // per_epoch if per_epoch else 0
        return Plan(Span(per_epoch, state.max_steps, state.global_step, epochs_done), settings)

    def train_loader(self) -> Any:
        return _unprepared(self.trainer.callback_handler.train_dataloader)

    def val_loaders(self) -> dict[str, Any]:
        trainer, datasets = self.trainer, self.trainer.eval_dataset
        if datasets is None:
            return {}
        # The trainer keeps each loader that it makes, and saves their states.
        with replaced(trainer.accelerator, "_dataloaders", []), replaced(trainer, "_eval_dataloaders", {}):
            if isinstance(datasets, dict):
                return {name: _unprepared(trainer.get_eval_dataloader(name)) for name in datasets}
            return {"": _unprepared(trainer.get_eval_dataloader())}

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Also puts the model in train mode, which the trainer does only inside its step."""
        with ExitStack() as exits:
            exits.enter_context(replaced(self.trainer, "log", nothing))
            exits.enter_context(replaced(self.trainer.callback_handler, "callbacks", []))
            # Experiments step the optimizer inside Accelerate's wrapper, and the scheduler would warn of the order.
            exits.enter_context(replaced(self.trainer.optimizer, "_opt_called", True))
            for module in self.model.modules():
                exits.callback(setattr, module, "training", module.training)
            self.model.train()
            yield

    def parts(self, example: Callable[[], Any]) -> Parts:
        trainer, scheduler = self.trainer, getattr(self.trainer.lr_scheduler, "scheduler", self.trainer.lr_scheduler)
        # The stock loss is a plain mean without a count. The user's own may divide by it.
        is_stock = trainer.compute_loss_func is None and trainer.compute_loss.__module__ == "transformers.trainer"

        def step_fn(model: nn.Module, batch: Any) -> Tensor:
            items = None if is_stock else trainer.get_batch_samples(iter([batch]), 1, self.device)[1]
            return _loss(trainer, model, batch, items)

        follows_metric = plateau_in(scheduler) is not None or type(scheduler).__name__ == "GreedyLR"
        played = [scheduler] if isinstance(scheduler, LRScheduler) and not follows_metric else []
        return Parts(self.optimizers, step_fn, played, is_steered=not played and not follows_metric)

    def backward_loss(self, step_fn: StepFn, batch: Any, items: Any) -> Tensor:
        loss = _loss(self.trainer, self.model, batch, items)
        is_share = getattr(self.trainer, "loss_is_scaled_for_ga", None)
        if is_share is None:
            is_share = self._counts_items and (items is not None or self.trainer.compute_loss_func is not None)
        return loss if is_share else loss / self.trainer.args.gradient_accumulation_steps

    @property
    def _counts_items(self) -> bool:
        return bool(self.trainer.model_accepts_loss_kwargs) or self.trainer.compute_loss_func is not None


def _loss(trainer: Any, model: nn.Module, batch: Any, items: Any) -> Tensor:
    inputs = trainer._prepare_inputs(batch)
    with trainer.compute_loss_context_manager():
        return trainer.compute_loss(model, inputs, num_items_in_batch=items)


def _unprepared(loader: Any) -> Any:
    """The DataLoader inside Accelerate's, which gives this rank's share."""
    return getattr(loader, "base_dataloader", loader)
