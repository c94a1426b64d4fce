"""For each check, broken programs and the most similar correct ones: `build(True)` and `build(False)`."""

import math
import queue
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from checks.programs import Net, blobs, curve, loader, mlp, pretrained, program, text
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler


class Bug(NamedTuple):
    build: Callable
    code: str
    severity: str
    where: str | None  # one of the finding's places
    says: str  # part of its message


BUGS = {}


def bug(code, where=None, says="", severity="warning"):
    def register(build):
        BUGS[build.__name__] = Bug(build, code, severity, where, says)
        return build

    return register


def ending(*layers, outputs=4):
    return nn.Sequential(*mlp(8, 32, outputs), *layers)


def binary(outputs=1):
    x, y = curve(outputs)
    return x, (y > 0).float()


def two_parts(forward):
    return Net(forward, body=nn.Sequential(nn.Linear(8, 16), nn.Tanh()), head=nn.Linear(16, 4))


def scheduled(schedule, **config):
    built = program(config=config)
    return built | {"scheduler": schedule(built["optimizer"])}


def language_model(mix, mixer, step=lambda m, ids: F.cross_entropy(m(ids[:, :-1]).mT, ids[:, 1:])):
    parts = {"embed": nn.Embedding(12, 16), "mixer": mixer, "head": nn.Linear(16, 12)}
    model = Net(lambda m, ids: m.head(mix(m.mixer, m.embed(ids))), **parts)
    return program(model, [text()], step_fn=lambda m, batch: step(m, batch[0]), lr=3e-2)


def recurrent(step):
    return language_model(lambda gru, h: gru(h)[0], nn.GRU(16, 16, batch_first=True), step)


# Batch inspection


@bug("no-batches", severity="error")
def fewer_samples_than_a_batch(broken):
    return program(train_loader=loader(blobs(), 200, drop_last=broken))


@bug("label-out-of-range", severity="error")
def labels_from_one(broken):
    x, y = blobs()
    return program(data=(x, y + broken))


@bug("short-last-batch", severity="error")
def last_batch_of_one_meets_batchnorm(broken):
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))
    return program(model, train_loader=loader(blobs(count=129), drop_last=not broken))


@bug("short-last-batch", severity="error")
def last_validation_batch_loses_its_axis(broken):
    model = Net(lambda m, x: m.body(x).squeeze(*() if broken else (1,)), body=mlp(8, 16, 1))
    x, y = binary(1)
    val = loader((torch.randn(17, 8), y[:17, 0]), shuffle=False)
    return program(model, (x, y[:, 0]), F.binary_cross_entropy_with_logits, val_loader=val)


# The step and the optimizer


@bug("exception", "2", "mat1 and mat2", "error")
def layer_of_the_wrong_size(broken):
    return program(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(15 if broken else 16, 4)))


@bug("step-fails", severity="error")
def failure_that_does_not_repeat(broken):
    outages = queue.SimpleQueue()  # which cannot be rewound
    outages.put(OSError("the network is down"))

    def step(model, batch):
        if broken and torch.is_grad_enabled() and batch[1].tolist() == [0, 1, 2, 3] * 4 and not outages.empty():
            raise outages.get()
        return F.cross_entropy(model(batch[0]), batch[1])

    return program(step_fn=step, train_loader=loader(blobs(), shuffle=False))


@bug("non-finite-weights", severity="error")
def uninitialised_weights(broken):
    model = mlp()
    model[0].weight.data[3, 2] = math.nan if broken else 0
    return program(model)


@bug("state-not-detached", "smoothed", severity="error")
def running_mean_keeps_its_graph(broken):
    def forward(m, x):
        h = m.body(x)
        scores = m.head(h - m.smoothed)
        m.smoothed = 0.9 * m.smoothed + 0.1 * (h if broken else h.detach()).mean(0)
        return scores

    model = two_parts(forward)
    model.register_buffer("smoothed", torch.zeros(16))
    return program(model)


@bug("nothing-to-train", says="Every parameter is frozen", severity="error")
def everything_frozen(broken):
    return program(mlp().requires_grad_(not broken))


@bug("stale-optimizer", severity="error")
def optimizer_of_another_model(broken):
    model = mlp()
    return program(model, optimizer=Adam((mlp() if broken else model).parameters(), 1e-2))


@bug("not-in-optimizer", "body")
def random_body_left_out_of_the_optimizer(broken):
    model, data = two_parts(lambda m, x: m.head(m.body(x))), blobs()
    return program(model if broken else pretrained(model, data), data, optimizer=Adam(model.head.parameters(), 1e-2))


@bug("not-in-optimizer", "loss_fn.centres")
def loss_with_parameters_of_its_own(broken):
    loss_fn = Net(lambda m, z, y: F.cross_entropy(z @ m.centres, y), centres=nn.Parameter(torch.randn(4, 4)))
    model = mlp()
    return program(model, loss_fn=loss_fn, optimizer=Adam([*model.parameters(), *[loss_fn.centres][broken:]], 1e-2))


@bug("unregistered-layer", "parts")
def layers_in_a_plain_dict(broken):
    parts = (dict if broken else nn.ModuleDict)({"body": nn.Linear(8, 16)})
    return program(Net(lambda m, x: m.head(m.parts["body"](x).relu()), parts=parts, head=nn.Linear(16, 4)))


@bug("unregistered-layer", "scale")
def tensor_that_is_no_parameter(broken):
    scale = torch.ones(4, requires_grad=True) if broken else nn.Parameter(torch.ones(4))
    return program(Net(lambda m, x: m.scale * m.body(x), scale=scale, body=mlp()))


@bug("layer-built-in-forward")
def head_built_in_forward(broken):
    return program(two_parts(lambda m, x: (nn.Linear(16, 4) if broken else m.head)(m.body(x))))


@bug("optimized-twice", "0.weight")
def weight_listed_twice(broken):
    model = mlp()
    with warnings.catch_warnings(action="ignore"):
        return program(model, optimizer=Adam([*model.parameters(), *[model[0].weight] * broken], 1e-2))


@bug("zero-learning-rate", severity="error")
def schedule_stuck_at_zero(broken):
    return scheduled(lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda n: 0 if broken else min(n / 20, 1)))


@bug("weights-unchanged", says="bfloat16")
def updates_lost_in_rounding(broken):
    model, (x, y) = mlp().bfloat16(), blobs()
    return program(model, (x.bfloat16(), y), optimizer=SGD(model.parameters(), 1e-9 if broken else 0.1))


# The loss


@bug("activation-twice", "2", "softmax again")
def hand_written_softmax_before_cross_entropy(broken):
    def loss(z, y):
        return F.cross_entropy(z.exp() / z.exp().sum(1, keepdim=True) if broken else z.log_softmax(1), y)

    return program(loss_fn=loss)


@bug("activation-twice", "3", "sigmoid again")
def sigmoid_before_bce_with_logits(broken):
    return program(ending(nn.Sigmoid(), outputs=3), binary(3), nn.BCEWithLogitsLoss() if broken else nn.BCELoss())


@bug("activation-twice", "3")
def softmax_before_log_softmax(broken):
    return program(ending(*[nn.Softmax(1)] * broken, nn.LogSoftmax(1)), loss_fn=F.nll_loss)


@bug("activation-on-logits", "3")
def relu_before_sigmoid(broken):
    return program(ending(*[nn.ReLU()] * broken, nn.Sigmoid(), outputs=3), binary(3), nn.BCELoss())


@bug("activation-on-logits", "3", "tanh")
def tanh_on_logits_against_soft_capping(broken):
    return program(ending(nn.Tanh()), loss_fn=lambda z, y: F.cross_entropy(z if broken else 30 * z, y))


@bug("activation-on-logits", "3", "dropout")
def dropout_on_logits(broken):
    return program(ending(nn.Dropout(0.5 * broken)))


@bug("not-log-probabilities", "2", "raw scores")
def logits_into_nll_loss(broken):
    return program(ending(*[nn.LogSoftmax(1)] * (not broken)), loss_fn=nn.NLLLoss())


@bug("not-log-probabilities", says="gets probabilities")
def probabilities_into_kl_div(broken):
    def loss(z, y):
        p = z.softmax(1)
        return F.kl_div(p if broken else (p + 1e-8).log(), F.one_hot(y, 4) * 0.8 + 0.05, reduction="batchmean")

    return program(loss_fn=loss)


@bug("not-probabilities", "2", severity="error")
def logits_into_bce(broken):
    return program(ending(outputs=3), binary(3), nn.BCELoss() if broken else nn.BCEWithLogitsLoss())


@bug("wrong-class-axis", "3")
def log_softmax_over_the_batch(broken):
    return program(ending(nn.LogSoftmax(0 if broken else 1)), loss_fn=F.nll_loss)


@bug("wrong-class-axis", "conv")
def channels_viewed_as_rows(broken):
    def loss(z, y):
        return F.cross_entropy((z if broken else z.permute(0, 2, 3, 1)).reshape(-1, 4), y.flatten())

    x = torch.randn(64, 4, 5, 5)
    return program(Net(lambda m, x: m.conv(x), conv=nn.Conv2d(4, 4, 1)), (x, x.argmax(1)), loss, lr=0.1)


@bug("wrong-class-axis", "2")
def sequence_as_long_as_the_classes_are_many(broken):
    x = torch.randn(128, 4, 8)
    return program(data=(x, x[..., :4].argmax(-1)), loss_fn=lambda z, y: F.cross_entropy(z if broken else z.mT, y))


@bug("wrong-class-axis", says="for classes")
def cross_entropy_on_a_single_output(broken):
    loss_fn = F.cross_entropy if broken else F.binary_cross_entropy_with_logits
    return program(ending(outputs=1), binary(), lambda z, y: loss_fn(z[:, 0], y[:, 0]))


@bug("loss-arguments-swapped")
def target_first(broken):
    return program(
        ending(outputs=3),
        binary(3),
        lambda z, y: (F.binary_cross_entropy_with_logits if broken else F.mse_loss)(y, z),
    )


@bug("targets-not-probabilities", says="sum to more than 1")
def several_labels_into_cross_entropy(broken):
    return program(data=binary(4), loss_fn=F.cross_entropy if broken else F.binary_cross_entropy_with_logits)


@bug("target-out-of-reach", "3")
def sigmoid_against_signed_targets(broken):
    return program(ending(nn.Sigmoid() if broken else nn.Tanh(), outputs=1), curve(), F.mse_loss)


@bug("target-out-of-reach", "3", "several labels")
def softmax_for_several_labels(broken):
    return program(ending(nn.Softmax(1) if broken else nn.Sigmoid()), binary(4), nn.BCELoss())


@bug("loss-broadcasts", "batch[1]")
def hand_written_loss_broadcasts(broken):
    def loss(z, y):
        pairs = (z[:, 0, None] - z[:, 0]) * (y[:, None] - y).sign()  # on purpose
        return ((z if broken else z[:, 0]) - y).square().mean() + 0.01 * F.softplus(-pairs).mean()

    x, y = curve()
    return program(ending(outputs=1), (x, y[:, 0]), loss)


@bug("loss-maximised")
def negated_nll_loss(broken):
    return program(loss_fn=lambda z, y: (-1 if broken else 1) * F.nll_loss(z.log_softmax(1), y))


@bug("loss-term-detached")
def detached_second_term(broken):
    def loss(z, y):
        second = F.mse_loss(z, F.one_hot(y, 4).float())
        return F.cross_entropy(z, y) + (second.detach() if broken else second / second.detach())

    return program(loss_fn=loss)


@bug("loss-term-detached", says="not differentiable")
def dice_term_of_thresholded_scores(broken):
    def loss(z, y):
        p = (z > 0).float() if broken else z.sigmoid()
        return F.binary_cross_entropy_with_logits(z, y) + 0.5 * (1 - 2 * (p * y).sum() / (p.sum() + y.sum() + 1))

    return program(mlp(8, 32, 1), binary(), loss)


@bug("loss-term-detached", says="detached weights")
def penalty_on_the_weights_data(broken):
    def step(m, batch):
        penalty = sum((p.data if broken else p).square().sum() for p in m.parameters())
        return F.cross_entropy(m(batch[0]), batch[1]) + 1e-4 * penalty

    return program(step_fn=step)


@bug("loss-term-detached", says="keeps no graph")
def gradient_penalty_without_a_graph(broken):
    def step(m, batch):
        with torch.enable_grad():
            loss = F.cross_entropy(m(x := batch[0].clone().requires_grad_()), batch[1])
            [slope] = torch.autograd.grad(loss, x, retain_graph=True, create_graph=not broken)
            return loss + 0.1 * slope.square().sum()

    return program(step_fn=step)


@bug("graph-cut", "mean", "Sampling is not differentiable")
def latent_drawn_without_reparameterisation(broken):
    def forward(m, x, _):
        posterior = torch.distributions.Normal(mean := m.mean(x), 0.1)
        return (
            F.mse_loss(m.decoder(posterior.sample() if broken else posterior.rsample()), x) + mean.square().mean() / 99
        )

    return program(Net(forward, mean=nn.Linear(8, 8), decoder=mlp(8, 32, 8)), loss_fn=None)


def aligned(labels, steps=8, **options):
    def step(m, batch):
        scores = m(batch[0]).view(-1, steps, 5).transpose(0, 1).log_softmax(-1)
        padded = F.pad(batch[1][:, None] + labels, (0, 1))
        return F.ctc_loss(scores, padded, [steps] * len(padded), [len(labels)] * len(padded), **options)

    return program(mlp(8, 32, steps * 5), blobs(classes=2), step_fn=step)


@bug("impossible-alignment", says="that is its blank")
def ctc_labels_from_zero(broken):
    return aligned(torch.tensor([0, 2]) + (not broken))


@bug("impossible-alignment", says="too short")
def ctc_inputs_shorter_than_their_targets(broken):
    return aligned(torch.tensor([1, 3, 1]), 2 if broken else 8, zero_infinity=True)


@bug("unscaled-input", "batch[1]")
def raw_numbers_beside_embeddings(broken):
    def forward(m, kind, x):
        return m.head(torch.cat([m.embed(kind), x if broken else m.norm(x)], 1))

    x, y = blobs()
    parts = {"embed": nn.Embedding(3, 4), "head": mlp(12, 32, 4)} | ({} if broken else {"norm": nn.BatchNorm1d(8)})
    return program(Net(forward, **parts), (torch.randint(3, y.shape), 500 * x + 2000, y))


@bug("first-loss-too-high", "2")
def output_layer_of_unit_scale(broken):
    model = mlp(8, 256, 10)
    nn.init.normal_(model[2].weight, std=3 if broken else 0.1)
    return program(model, blobs(classes=10))


@bug("step-warning", says="look here", severity="info")
def python_warning(broken):
    def loss(z, y):
        warnings.warn("look here", UserWarning if broken else DeprecationWarning, stacklevel=1)
        return F.cross_entropy(z, y)

    return program(loss_fn=loss)


# Diagnosis by experiment


@bug("learning-rate-too-high", says="diverges")
def sgd_diverges(broken):
    model = mlp(8, 32, 1)
    return program(model, curve(), F.mse_loss, optimizer=SGD(model.parameters(), 5 if broken else 0.1))


@bug("learning-rate-too-high", says="not at your 3")
def adam_kills_the_units(broken):
    return program(mlp(8, 32, 32, 32, 1), curve(), F.mse_loss, lr=3 if broken else 3e-2)


@bug("learning-rate-too-low")
def schedule_returns_the_rate_for_the_factor(broken):
    built = program(lr=3e-4)
    return built | {"scheduler": lr_scheduler.LambdaLR(built["optimizer"], lambda n: 3e-4 if broken else 1)}


@bug("weight-decay-too-high")
def coupled_weight_decay(broken):
    model = mlp(8, 32, 32, 4)
    return program(model, optimizer=(Adam if broken else AdamW)(model.parameters(), 1e-2, weight_decay=0.5))


@bug("cannot-overfit", says="2 samples")
def input_is_ignored(broken):
    return program(Net(lambda m, x: m.body(torch.ones_like(x) if broken else x), body=mlp()))


# Gradient flow


@bug("graph-cut", "body", "detach()")
def detach_against_a_stop_gradient_branch(broken):
    return program(two_parts(lambda m, x: m.head(m.body(x).detach() + (0 if broken else m.body(x)))))


@bug("graph-cut", "body", "gradients off")
def body_under_no_grad(broken):
    def forward(m, x):
        with torch.set_grad_enabled(not broken):
            h = m.body(x)
        return m.head(h)

    return program(two_parts(forward))


@bug("graph-cut", "body")
def round_trip_through_numpy(broken):
    def forward(m, x):
        h = m.body(x)
        copied = torch.from_numpy(h.detach().numpy().copy())
        return m.head(copied if broken else h)

    return program(two_parts(forward))


@bug("graph-cut", "body", "round")
def rounding_against_straight_through(broken):
    def forward(m, x):
        h = 3 * m.body(x)
        return m.head(h.round() if broken else h + (h.round() - h).detach())

    return program(two_parts(forward))


@bug("graph-cut", severity="error")
def loss_rewrapped_to_silence_autograd(broken):
    def loss(z, y):
        value = F.cross_entropy(z, y)
        return torch.tensor(value.item(), requires_grad=True) if broken else value

    return program(loss_fn=loss)


@bug("unused-parameters", "extra", "never reaches the loss")
def result_is_dropped(broken):
    def forward(m, x):
        h = m.body(x)
        refined = m.extra(h).tanh()
        return m.head(h if broken else refined)

    model = two_parts(forward)
    model.extra = nn.Linear(16, 16)
    return program(model)


@bug("unused-parameters", "layers.2")
def loop_stops_one_layer_short(broken):
    def forward(m, x):
        for layer in m.layers[: len(m.layers) - broken]:
            x = layer(x).tanh()
        return m.head(x)

    return program(Net(forward, layers=nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), head=nn.Linear(8, 4)))


@bug("zero-gradient", "branch")
def constant_gate_of_zero(broken):
    gate = torch.zeros(()) if broken else nn.Parameter(torch.zeros(()))
    return program(Net(lambda m, x: m.head(x + m.gate * m.branch(x)), gate=gate, branch=mlp(8, 16, 8), head=mlp()))


@bug("vanishing-gradient", "body")
def tiny_factor(broken):
    return program(two_parts(lambda m, x: m.head(m.body(x) * (1e-9 if broken else 1e-1) + x.repeat(1, 2))))


@bug("exploding-gradient", severity="info")
def huge_loss(broken):
    return program(loss_fn=lambda z, y: F.cross_entropy(z, y) * (1e6 if broken else 10))


@bug("frozen-at-init", "body")
def frozen_before_the_weights_were_loaded(broken):
    model, data = nn.Sequential(), blobs()
    model.body, model.relu, model.head = mlp(8, 32, 32), nn.ReLU(), nn.Linear(32, 4)
    (model if broken else pretrained(model, data)).body.requires_grad_(False)
    return program(model, data)


# Units


@bug("dead-units", "0")
def a_third_of_the_units_dead(broken):
    model = mlp(8, 48, 4)
    model[0].bias.data[:16] = -20 if broken else -0.5
    return program(model)


@bug("dead-units", "conv", severity="error")
def dead_channels_behind_a_functional_relu(broken):
    model = Net(lambda m, x: m.head(F.relu(m.conv(x)).flatten(1)), conv=nn.Conv1d(2, 8, 3), head=nn.Linear(32, 4))
    nn.init.constant_(model.conv.bias, -20 if broken else 0)
    return program(model, blobs(2, 6))


@bug("saturated-units", "0")
def tanh_with_huge_weights(broken):
    model = mlp(activation=nn.Tanh)
    nn.init.normal_(model[0].weight, std=50 if broken else 1)
    return program(model)


# The model


@bug("samples-mixed", "attention", "batch axis for the sequence")
def attention_over_the_batch(broken):
    attention = nn.MultiheadAttention(8, 2, batch_first=not broken)
    model = Net(lambda m, x: m.head(m.attention(x, x, x)[0].mean(1)), attention=attention, head=nn.Linear(8, 4))
    return program(model, blobs(6, 8))


@bug("samples-mixed", "attention", "batch axis for the sequence")
def attention_over_the_batch_behind_a_class_token(broken):
    def forward(m, x):
        x = torch.cat([m.token.expand(len(x), -1, -1), m.embed(x)], 1)
        return m.head(m.attention(x, x, x)[0][:, 0])

    parts = {"token": nn.Parameter(torch.randn(1, 1, 8)), "embed": nn.Linear(8, 8), "head": nn.Linear(8, 4)}
    return program(Net(forward, attention=nn.MultiheadAttention(8, 2, batch_first=not broken), **parts), blobs(5, 8))


@bug("samples-mixed", says="normalize works across the batch")
def towers_normalised_over_the_batch(broken):
    def forward(m, a, b):
        axis = 0 if broken else 1
        scores = F.normalize(m.left(a), dim=axis) @ F.normalize(m.right(b), dim=axis).T
        return F.cross_entropy(10 * scores, torch.arange(len(a)))

    return program(Net(forward, left=mlp(8, 32, 8), right=mlp(8, 32, 8)), curve(8), loss_fn=None)


@bug("samples-mixed", "lstm", "batch axis for the sequence")
def recurrence_over_the_batch(broken):
    lstm = nn.LSTM(3, 16, batch_first=not broken)
    return program(Net(lambda m, x: m.head(m.lstm(x)[0][:, -1]), lstm=lstm, head=nn.Linear(16, 4)), blobs(4, 3))


@bug("samples-mixed", says="softmax")
def pooling_softmax_over_the_batch(broken):
    def forward(m, x):
        return m.head((m.score(x).softmax(0 if broken else 1) * x).sum(1))

    return program(Net(forward, score=nn.Linear(8, 1), head=mlp()), blobs(6, 8))


@bug("samples-mixed", says="does not transpose")
def predictions_meet_other_samples_targets(broken):
    def forward(m, x):
        scores = m.body(x.transpose(0, 1))
        return (scores if broken else scores.transpose(0, 1)).reshape(-1, 4)

    x = torch.randn(128, 6, 8)
    return program(Net(forward, body=mlp()), (x, x[..., :4].argmax(-1)), lambda z, y: F.cross_entropy(z, y.flatten()))


@bug("sees-the-future", "mixer", "conv1d")
def convolution_padded_on_both_sides(broken):
    padding = (1, 1) if broken else (2, 0)
    return language_model(lambda conv, h: conv(F.pad(h.mT, padding)).mT.relu(), nn.Conv1d(16, 16, 3))


@bug("sees-the-future", "mixer", "causal mask")
def mask_off_by_one(broken):
    def mix(attention, h):
        return h + attention(h, h, h, attn_mask=torch.ones(9, 9).triu(1 + broken).bool())[0]

    return language_model(mix, nn.MultiheadAttention(16, 2, batch_first=True))


@bug("sees-the-future", "gru")
def bidirectional_forecaster(broken):
    gru = nn.GRU(1, 8 if broken else 16, batch_first=True, bidirectional=broken)
    wave = (torch.arange(10.0) / 2 + 6 * torch.rand(128, 1)).sin()[..., None]
    model = Net(lambda m, x: m.head(m.gru(x)[0]), gru=gru, head=nn.Linear(16, 1))
    return program(model, (wave[:, :-1], wave[:, 1:]), F.mse_loss, lr=3e-2)


@bug("labels-not-shifted")
def targets_are_the_inputs(broken):
    return recurrent(lambda m, ids: F.cross_entropy(m(ids)[:, :-1].mT, ids[:, :-1] if broken else ids[:, 1:]))


@bug("labels-shifted-twice")
def shifted_by_the_data_and_by_the_loss(broken):
    return recurrent(lambda m, ids: F.cross_entropy(m(ids)[:, :-2].mT, ids[:, 2:] if broken else ids[:, 1:-1]))


@bug("dropout-in-eval")
def dropout_module_built_in_forward(broken):
    return program(two_parts(lambda m, x: m.head(nn.Dropout(0.2).train(broken or m.training)(m.body(x)))))


@bug("dropout-in-eval")
def attention_dropout_stays_on(broken):
    def forward(m, x):
        h = m.body(x)
        return m.head(F.scaled_dot_product_attention(h, h, h, dropout_p=0.1 * (broken or m.training)).mean(1))

    return program(two_parts(forward), blobs(3, 8))


@bug("batchnorm-in-eval")
def functional_batchnorm_always_training(broken):
    model = two_parts(lambda m, x: m.head(F.batch_norm(m.body(x), m.mean, m.var, training=broken or m.training)))
    model.register_buffer("mean", torch.zeros(16))
    model.register_buffer("var", torch.ones(16))
    return program(model)


@bug("dropout-too-high", "2")
def keep_probability_for_drop_probability(broken):
    return program(nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.9 if broken else 0.7), nn.Linear(64, 4)))


@bug("batchnorm-momentum", "1")
def momentum_as_in_keras(broken):
    norm = nn.BatchNorm1d(16, momentum=0.99 if broken else None)
    return program(nn.Sequential(nn.Linear(8, 16), norm, nn.ReLU(), nn.Linear(16, 4)))


@bug("batchnorm-shared", "norm")
def one_batchnorm_for_two_layers_against_two_views(broken):
    def forward(m, x):
        if broken:
            return m.head(m.norm(m.second(m.norm(m.first(x)).relu())).relu())
        return m.head(m.second(m.norm(m.first(x)).relu() + m.norm(m.first(x.flip(1))).relu()))

    parts = {"first": nn.Linear(8, 16), "second": nn.Linear(16, 16), "head": nn.Linear(16, 4)}
    return program(Net(forward, norm=nn.BatchNorm1d(16), **parts))


@bug("signal-vanishes")
def deep_sigmoid_stack(broken):
    model = mlp(8, *[32] * 10, 4, activation=nn.Sigmoid if broken else nn.Tanh)
    return program(model, lr=3e-3)


@bug("signal-explodes")
def deep_stack_of_unit_weights(broken):
    model = mlp(8, *[32] * 8, 4)
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=1 if broken else 0.25)
    return program(model, optimizer=SGD(model.parameters(), 1e-2))


@bug("no-activation")
def activations_left_out(broken):
    return program(mlp(8, 32, 32, 4, activation=nn.Identity) if broken else mlp(8, 2, 4, activation=nn.Identity))


@bug("symmetric-init", "0", "zero", "error")
def all_weights_zero(broken):
    model = mlp()
    for parameter in (model if broken else model[2]).parameters():
        nn.init.zeros_(parameter)
    return program(model)


@bug("symmetric-init", "0", "one constant")
def all_weights_alike(broken):
    model = mlp(8, 32, 1, activation=nn.Tanh)
    for parameter in (model if broken else model[0]).parameters():
        nn.init.constant_(parameter, 0.1)
    return program(model, curve(), F.mse_loss)


# The schedule


@bug("schedule-decays-early", "scheduler")
def exponential_decay_per_step(broken):
    return scheduled(lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9 if broken else 0.98))


@bug("schedule-decays-early", "scheduler")
def milestones_in_epochs(broken):
    return scheduled(lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [8, 16] if broken else [60, 120, 160]))


@bug("schedule-rebounds", "scheduler")
def cosine_period_in_epochs(broken):
    kind = lr_scheduler.CosineAnnealingLR if broken else lr_scheduler.CosineAnnealingWarmRestarts
    return scheduled(lambda optimizer: kind(optimizer, 25))


@bug("schedule-fails", "scheduler", "step 151", "error")
def one_cycle_shorter_than_the_run(broken):
    return scheduled(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 2e-2, 150 if broken else 200))


@bug("schedule-fails", "scheduler", "negative at step 102", "error")
def linear_decay_past_zero(broken):
    return scheduled(lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / (100 if broken else 200)))


@bug("warm-up-too-long", "scheduler")
def warm_up_of_a_longer_run(broken):
    return scheduled(lambda optimizer: lr_scheduler.LinearLR(optimizer, 1e-3, total_iters=5000 if broken else 150))


@bug("scheduler-detached", "scheduler")
def scheduler_of_another_optimizer(broken):
    return scheduled(lambda optimizer: lr_scheduler.StepLR(program()["optimizer"] if broken else optimizer, 150))


# Resume


@bug("inexact-resume", "model.calls", severity="info")
def counter_in_a_plain_attribute(broken):
    def forward(m, x):
        m.calls += m.training
        return m.head(m.body(x) * (1 + 1 / (1 + m.calls)))

    model = two_parts(forward)
    model.register_buffer("calls", torch.zeros(())) if not broken else setattr(model, "calls", 0)
    return program(model)


@bug("inexact-resume", "calls", severity="info")
def counter_in_a_closure_against_one_that_is_only_logged(broken):
    calls = 0

    def loss(z, y):
        nonlocal calls
        calls += 1
        return F.cross_entropy(z, y) + z.square().mean() / (calls if broken else 10)

    return program(loss_fn=loss)


@bug("inexact-resume", "optimizer._step", severity="info")
def counter_on_the_optimizer(broken):
    class WarmingUp(Adam):
        _step = 0

        def step(self):
            self._step += 1
            self.param_groups[0]["lr"] = 1e-2 * (min(self._step / 5, 1) if broken else 1)
            super().step()

    return program(model := mlp(), optimizer=WarmingUp(model.parameters()))


@bug("inexact-resume", "noise", severity="info")
def generator_of_its_own(broken):
    noise = torch.Generator() if broken else None
    return program(loss_fn=lambda z, y: F.cross_entropy(z + torch.randn(z.shape, generator=noise) / 10, y))


@bug("inexact-resume", "dataset", "fetched again", "info")
def unseeded_augmentation(broken):
    def collate(rows):
        x, y = torch.utils.data.default_collate(rows)
        return x + (np.random.default_rng() if broken else np.random).random() / 10, y

    return program(train_loader=loader(blobs(), collate_fn=collate))
