"""Small programs for the tests of FSDP, and a way to run many of them in one launch."""

import copy
import os

import torch
import torch.nn.functional as F
from helpers import QUIET
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from trainkit import DebugTrainer, Trainer
from trainkit.parallel.fsdp import lending

WORDS, WIDTH = 11, 8  # neither divides among three ranks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        self.up, self.down, self.rare = nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        if self.training and torch.rand(()) < 0.3:  # on some ranks, on all or on none
            x = x + self.rare(x)
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Language(nn.Module):
    """With tied weights, a scalar, and layers that have fewer rows than there are ranks."""

    _no_split_modules = ("Block",)

    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(WORDS, WIDTH), nn.ModuleList(Block() for _ in range(3))
        self.head, self.scale, self.call = nn.Linear(WIDTH, WORDS), nn.Parameter(torch.empty(())), call
        self.head.weight = self.embedding.weight
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.constant_(self.scale, 0.5)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = self.call(block, x)
        return (self.head(x) * self.scale).transpose(1, 2)


class Sentences(TensorDataset):
    """Of unequal lengths, so that batches weigh differently."""

    def __init__(self, size, spoil=None):
        tokens = torch.randint(WORDS, (size, 5), generator=torch.Generator().manual_seed(size))
        is_padding = torch.arange(5) > torch.arange(size)[:, None] % 5
        super().__init__(tokens, ((tokens + 1) % WORDS).masked_fill(is_padding, -100))
        self.spoil = spoil

    def __getitem__(self, index):
        return self.spoil(index, *super().__getitem__(index)) if self.spoil else super().__getitem__(index)


def language(model=None, optimizer=lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-3), spoil=None, **changes):
    model = model or Language()
    made = optimizer(model.parameters())
    return {
        "model": model,
        "optimizer": made,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(made, 0.95),
        "train_loader": DataLoader(Sentences(26, spoil), 4),
        "val_loader": DataLoader(Sentences(9), 4),
        "loss_fn": None if "step_fn" in changes else F.cross_entropy,
    } | changes


def frozen():
    model = Language()
    model.blocks[0].requires_grad_(False)
    model.blocks[1].up.requires_grad_(False)

    class Thaw:
        def on_step(self, run, metrics):
            if run.step == 3:
                if run.is_main:  # so that rank thaws the weights that it has been lent
                    run.model(torch.zeros(1, 2, dtype=torch.long))
                run.model.blocks[1].requires_grad_(True)

    return language(model, callbacks=[Thaw()])


def checkpointed():
    return language(Language(lambda block, x: checkpoint(block, x, use_reentrant=False)))


def reentrant():
    return language(Language(lambda block, x: checkpoint(block, x, use_reentrant=True)))


def reaching_in():
    """A penalty on weights that it took before the sharding, a layer inside a block, and a weight of its own.

    One rank's last batch is short, and the weights' rows must not be taken for gathered samples.
    """
    model, bias = Language(), nn.Parameter(torch.zeros(WORDS, 1))
    weights = list(model.parameters())

    def step_fn(model, batch):
        extra = model.blocks[0].up(model.embedding(batch[0])).mean()
        penalty = sum(weight.square().sum() for weight in weights)
        return F.cross_entropy(model(batch[0]) + bias, batch[1]) + extra.square() + 1e-3 * penalty

    optimizer = lambda own: torch.optim.SGD([*own, bias], 0.1, 0.9, foreach=True)  # noqa: E731
    return language(model, optimizer, step_fn=step_fn, train_loader=DataLoader(Sentences(23), 4))


def penalised_slope():
    """It takes gradients inside the forward pass, as WGAN-GP and VQGAN do, and then calls the blocks again."""

    def step_fn(model, batch):
        with torch.enable_grad():
            y = x = model.embedding(batch[0])
            for block in model.blocks:
                y = block(y)
            slopes = torch.autograd.grad(y.square().mean(), [x, model.blocks[1].up.weight], create_graph=True)
        return F.cross_entropy(model(batch[0]), batch[1]) + 0.1 * sum(slope.square().sum() for slope in slopes)

    return language(step_fn=step_fn)


def by_a_side_door():
    """The loss takes features from inside the last block, and only later reads a block's weight."""
    model, seen = Language(), {"step": 0}
    model.blocks[2].down.register_forward_hook(lambda _, __, features: seen.update(features=features))
    model.marker = nn.Parameter(torch.empty(0))

    def step_fn(model, batch):
        model(batch[0])
        penalty = model.blocks[0].up.weight.norm() if seen["step"] >= 4 else torch.zeros(())
        return {"loss": F.cross_entropy(model.head(seen["features"]).mT, batch[1]) + penalty, "penalty": penalty}

    count = type("Count", (), {"on_step": lambda self, run, metrics: seen.update(step=run.step)})
    return language(model, step_fn=step_fn, callbacks=[count()])


def tended():
    """A callback that was written for whole weights."""

    class Tend:
        def on_start(self, run):
            self.teacher = copy.deepcopy(run.model).eval()

        def before_update(self, run):
            run.model.embedding.weight.grad[7:].zero_()
            run.model.head.bias.grad = torch.linspace(0, 0.1, WORDS)

        @torch.no_grad()
        def on_step(self, run, metrics):
            torch._foreach_lerp_(list(self.teacher.parameters()), list(run.model.parameters()), 0.5)
            self.teacher.head.bias.data = self.teacher.head.bias.data - run.model.head.bias.data
            run.model.blocks[0].down.weight.fill_diagonal_(0)
            torch.manual_seed(run.step)
            run.model.blocks[1].down.reset_parameters()
            run.with_whole_model(lambda: run.model.blocks[2].norm.weight.mul_(0.9))

        def on_validation(self, run, metrics):
            metrics["norm"] = run.model.head.weight.detach().norm()

        def on_end(self, run):
            run.model.load_state_dict(self.teacher.state_dict())

    return language(callbacks=[Tend()])


def in_place():
    """A Linear gives a view of its result, which torch's hook does not survive a write to."""
    layers = [nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), nn.Linear(WIDTH, WORDS)]
    loss = lambda scores, labels: F.cross_entropy(scores.transpose(1, 2), labels)  # noqa: E731
    return language(nn.Sequential(*layers), lambda weights: torch.optim.Adagrad(weights, 0.1, eps=1e-3), loss_fn=loss)


def recurrent():
    model = nn.ModuleDict({"words": nn.Embedding(WORDS, 6), "lstm": nn.LSTM(6, WORDS, batch_first=True)})

    def step_fn(model, batch):
        return F.cross_entropy(model.lstm(model.words(batch[0]))[0].transpose(1, 2), batch[1])

    return language(model, lambda weights: torch.optim.Adam(weights, 0.01, eps=1e-3, fused=True), step_fn=step_fn)


def built_on_meta():
    with torch.device("meta"):
        model = Language()
    return language(model)


def loaded_by_the_first():
    return built_on_meta() if rank() else language()


def gathering():
    """Its step holds collectives of its own."""
    model = nn.Sequential(nn.Embedding(WORDS, 5), nn.SyncBatchNorm(5), nn.Linear(5, WORDS))

    def step_fn(model, batch):
        scores = model(batch[0])
        everyone = [torch.empty_like(scores) for _ in range(2)]
        torch.distributed.all_gather(everyone, scores.detach())
        return F.cross_entropy(scores.mT, batch[1]) + 0.1 * (scores - torch.cat(everyone).mean(0)).square().mean()

    return language(model, step_fn=step_fn)


def pretrained():
    """A Llama, whose rotary buffers are in no state_dict."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, tie_word_embeddings=True, use_cache=False, **sizes))
    loader = DataLoader([{"input_ids": tokens, "labels": tokens} for tokens, _ in Sentences(16)], 4)
    return language(model, train_loader=loader, val_loader=loader, loss_fn=None)


def phases():
    model = nn.ModuleDict({"maker": Language(), "judge": nn.Linear(WORDS, 1)})

    def judging(model, batch):
        return model.judge(model.maker(batch[0]).detach().mT).square().mean()

    def making(model, batch):
        return (model.judge(model.maker(batch[0]).mT) - 1).square().mean()

    optimizers = {name: torch.optim.SGD(part.parameters(), 0.01) for name, part in model.items()}
    loader = DataLoader(Sentences(26), 4)
    return {
        "model": model,
        "optimizer": optimizers,
        "step_fn": {"judge": judging, "maker": making},
        "train_loader": loader,
    }


def trainer(build, debug=False, **settings):
    """On several ranks it is sharded, unless the settings say otherwise. In preflight, no weight counts as small."""
    lending.COPIED_BYTES = 1000 if build is tended else 0
    torch.manual_seed(0)
    config = QUIET | {"seed": 0, "parallel": "fsdp", "fsdp": {"min_params": 0}} | settings
    return (DebugTrainer if debug else Trainer)(**build(), config=config)


def fit(build, debug=False, **settings):
    (made := trainer(build, debug, **settings)).fit()
    return made


def rank():
    return int(os.environ.get("RANK", 0))
