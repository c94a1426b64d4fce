"""Correct programs of many architectures, each with something that a careless check would take for a bug."""

import copy

import torch
import torch.nn.functional as F
from checks.programs import Net, blobs, curve, loader, mlp, pretrained, program, text
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.data import DataLoader

ZOO = {}


def correct(build):
    ZOO[build.__name__] = build
    return build


@correct
def packed_lstm():
    def forward(m, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return m.head(torch.cat(list(m.lstm(packed)[1][0]), -1))

    x, y = blobs(6, 3)
    model = Net(forward, lstm=nn.LSTM(3, 12, bidirectional=True), head=nn.Linear(24, 4))
    return program(model, (x, torch.randint(2, 7, (128,)), y))


@correct
def time_major_language_model():
    def step(model, batch):
        ids = batch[0].T
        return F.cross_entropy(model(ids[:-1]).view(-1, 12), ids[1:].reshape(-1))

    parts = {"embed": nn.Embedding(12, 16), "gru": nn.GRU(16, 16), "head": nn.Linear(16, 12)}
    return program(Net(lambda m, ids: m.head(m.gru(m.embed(ids))[0]), **parts), [text()], step_fn=step)


@correct
def time_major_batches_as_long_as_wide():
    def collate(rows):
        return torch.stack([x for x, _ in rows], 1), torch.stack([y for _, y in rows])

    model = Net(lambda m, x: m.head(m.gru(x)[0][-1]), gru=nn.GRU(3, 16), head=nn.Linear(16, 4))
    return program(model, train_loader=loader(blobs(16, 3), collate_fn=collate))


@correct
def sequence_to_sequence_copy():
    def forward(m, source, target):
        return m.head(m.decoder(m.embed(target), m.encoder(m.embed(source))[1])[0])

    def step(model, batch):
        return F.cross_entropy(model(batch[0], batch[1][:, :-1]).mT, batch[1][:, 1:])

    ids, (encoder, decoder) = text(6), (nn.GRU(16, 24, batch_first=True) for _ in range(2))
    model = Net(forward, embed=nn.Embedding(13, 16), encoder=encoder, decoder=decoder, head=nn.Linear(24, 13))
    return program(model, (ids, F.pad(ids, (1, 0), value=12)), step_fn=step)


@correct
def sequence_autoencoder():
    def forward(m, ids):
        return m.head(m.decoder(m.embed(ids[:, :-1]), m.encoder(m.embed(ids))[1])[0])

    encoder, decoder = (nn.GRU(16, 24, batch_first=True) for _ in range(2))
    model = Net(forward, embed=nn.Embedding(12, 16), encoder=encoder, decoder=decoder, head=nn.Linear(24, 12))
    return program(model, [text(6)], step_fn=lambda m, b: F.cross_entropy(m(b[0]).mT, b[0][:, 1:]))


@correct
def autoencoder():
    x = blobs(12)[0].sigmoid()
    return program(
        nn.Sequential(mlp(12, 24, 3, 24, 12), nn.Sigmoid()),
        train_loader=DataLoader(x, 16, True),
        loss_fn=F.mse_loss,
    )


@correct
def variational_autoencoder():
    def step(model, batch):
        mean, log_variance = model.encoder(batch[0]).chunk(2, 1)
        decoded = model.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp()).sigmoid()
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        return F.binary_cross_entropy(decoded, batch[0], reduction="sum") + divergence

    model = Net(None, encoder=mlp(12, 24, 6), decoder=mlp(3, 24, 12))
    return program(model, [blobs(12)[0].sigmoid()], step_fn=step, lr=3e-3)


@correct
def diffusion():
    def step(model, batch):
        noise, t = torch.randn_like(batch[0]), torch.rand(len(batch[0]), 1)
        return F.mse_loss(model(torch.cat([(1 - t).sqrt() * batch[0] + t.sqrt() * noise, t], 1)), noise)

    return program(mlp(9, 32, 32, 8, activation=nn.SiLU), blobs()[:1], step_fn=step, lr=2e-3)


@correct
def unet_with_dice_loss():
    def block(a, b):
        return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(inplace=True))

    def forward(m, x):
        skip = m.down(x)
        return m.out(m.merge(torch.cat([skip, m.up(m.middle(F.max_pool2d(skip, 2)))], 1)))

    def loss(logits, mask):
        p = logits.sigmoid()
        return F.binary_cross_entropy_with_logits(logits, mask) + 1 - 2 * (p * mask).sum() / (p + mask).sum()

    x = F.interpolate(torch.randn(64, 1, 3, 3), size=8, mode="bilinear")
    parts = {
        "down": block(1, 4),
        "middle": block(4, 8),
        "up": nn.ConvTranspose2d(8, 4, 2, 2),
        "merge": block(8, 4),
    }
    return program(Net(forward, **parts, out=nn.Conv2d(4, 1, 1)), (x, (x > 0.5).float()), loss)


@correct
def full_batch_graph_network():
    x, y = blobs(count=60)
    links = ((y[:, None] == y) & (torch.rand(60, 60) < 0.3)).float() + torch.eye(60)
    model = Net(
        lambda m, x, a: (a @ m.second((a @ m.first(x)).relu())).log_softmax(1),
        first=nn.Linear(8, 16),
        second=nn.Linear(16, 4),
    )
    return program(model, loss_fn=F.nll_loss, train_loader=[(x, links / links.sum(1, keepdim=True), y)])


@correct
def batched_graphs():
    def collate(graphs):
        owner = torch.cat([torch.full((len(nodes),), n) for n, (nodes, _) in enumerate(graphs)])
        return torch.cat([nodes for nodes, _ in graphs]), owner, torch.stack([y for _, y in graphs])

    def forward(m, nodes, owner):
        return m.head(torch.zeros(int(owner.max()) + 1, 16).index_add(0, owner, m.node(nodes).relu()))

    graphs = [(x + 0.3 * torch.randn(2 + n % 4, 8), y) for n, (x, y) in enumerate(zip(*blobs(), strict=True))]
    model = Net(forward, node=nn.Linear(8, 16), head=nn.Linear(16, 4))
    return program(model, train_loader=DataLoader(graphs, 16, True, collate_fn=collate))


@correct
def vision_transformer_with_layer_scale_and_warm_up():
    def forward(m, x):
        h = torch.cat([m.token.expand(len(x), -1, -1), m.patch(x).flatten(2).mT], 1) + m.position
        return m.head(m.norm(h + m.scale * m.block(h)).mean(1))

    model = Net(
        forward,
        patch=nn.Conv2d(1, 16, 4, 4),
        token=nn.Parameter(torch.zeros(1, 1, 16)),
        position=nn.Parameter(torch.zeros(5, 16)),
        scale=nn.Parameter(torch.full((16,), 1e-6)),
        block=nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        norm=nn.LayerNorm(16),
        head=nn.Linear(16, 4),
    )
    nn.init.zeros_(model.head.weight)
    optimizer = AdamW(model.parameters(), 1e-2, weight_decay=0.1)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 100, 1))
    return program(
        model,
        blobs(1, 8, 8),
        nn.CrossEntropyLoss(label_smoothing=0.1),
        optimizer=optimizer,
        scheduler=scheduler,
    )


@correct
def large_targets():
    x, y = curve()
    return program(mlp(8, 32, 32, 1), (x, 500 + 200 * y), F.mse_loss)


@correct
def weak_signal_linear_regression():
    x, y = curve()
    model = nn.Linear(2, 1)
    return program(model, (x[:, :2], y + x[:, :1] / 2), F.mse_loss, optimizer=SGD(model.parameters(), 0.05))


@correct
def rare_multi_label_with_focal_bias():
    x, y = curve(6)
    model = mlp(8, 32, 6)
    nn.init.constant_(model[-1].bias, -4.6)
    return program(model, (x, (y > 0.8).float()), nn.BCEWithLogitsLoss(pos_weight=torch.full((6,), 5.0)))


@correct
def focal_loss():
    def loss(logits, y):
        log_p = logits.log_softmax(1)
        return F.nll_loss((1 - log_p.exp()) ** 2 * log_p, y)

    return program(loss_fn=loss)


@correct
def lora_on_a_random_base():
    def forward(m, x):
        return m.head(m.second(F.gelu(m.first(x) + m.up(m.down(x)))))

    frozen = {"first": nn.Linear(8, 32), "second": nn.Linear(32, 32), "head": nn.Linear(32, 4)}
    adapter = {"down": nn.Linear(8, 4, bias=False), "up": nn.Linear(4, 32, bias=False)}
    nn.init.zeros_(adapter["up"].weight)
    return program(Net(forward, **{name: part.requires_grad_(False) for name, part in frozen.items()}, **adapter))


@correct
def slow_fine_tuning():
    data = blobs()
    model = pretrained(mlp(8, 32, 32, 4), data)
    return program(model, data, lr=1e-6)


@correct
def default_sgd():
    model = nn.Sequential(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), mlp(54, 32, 16, 4))
    return program(model, blobs(1, 8, 8), optimizer=SGD(model.parameters(), 1e-3))


@correct
def moving_average_teacher():
    def step(model, batch):
        with torch.no_grad():
            for mine, theirs in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
                mine.lerp_(theirs, 0.01)
            target = model.teacher(batch[0] + 0.3 * torch.randn_like(batch[0]))
        return -F.cosine_similarity(model.predictor(model.student(batch[0])), target).mean()

    student = mlp(8, 32, 8)
    return program(
        Net(None, student=student, teacher=copy.deepcopy(student), predictor=mlp(8, 16, 8)),
        blobs()[:1],
        step_fn=step,
    )


@correct
def distillation():
    def step(model, batch):
        logits = model(batch[0])
        soft = F.kl_div((logits / 2).log_softmax(1), (teacher(batch[0]) / 2).softmax(1), reduction="batchmean")
        return soft + 0.1 * F.cross_entropy(logits, batch[1])

    data = blobs()
    teacher = pretrained(mlp(), data).eval()
    return program(data=data, step_fn=step)


@correct
def vector_quantisation():
    def step(model, batch):
        z = model.encoder(batch[0])
        code = model.codebook(torch.cdist(z, model.codebook.weight).argmin(1))
        rebuilt = model.decoder(z + (code - z).detach())
        return F.mse_loss(rebuilt, batch[0]) + F.mse_loss(code, z.detach()) + F.mse_loss(z, code.detach()) / 4

    model = Net(None, encoder=mlp(), codebook=nn.Embedding(16, 4), decoder=mlp(4, 32, 8))
    return program(model, blobs()[:1], step_fn=step)


@correct
def triplets_mined_in_the_batch():
    def loss(z, y):
        distance, same = torch.cdist(z, z), y[:, None] == y
        return ((distance * same).amax(1) - (distance + 1e3 * same).amin(1) + 1).relu().mean()

    return program(loss_fn=loss)


@correct
def two_towers():
    def step(model, batch):
        logits = model(*batch)
        return sum(F.cross_entropy(side, torch.arange(len(side))) for side in (logits, logits.T)) / 2

    model = Net(lambda m, a, b: 50 * F.normalize(m.left(a)) @ F.normalize(m.right(b)).T, left=mlp(), right=mlp())
    return program(model, curve(8), step_fn=step)


@correct
def angular_margin():
    def forward(m, x, y):
        return 64 * (F.linear(F.normalize(m.body(x)), F.normalize(m.centres)) - 0.35 * F.one_hot(y, 4))

    model = Net(forward, body=mlp(8, 32, 8), centres=nn.Parameter(torch.randn(4, 8)))
    return program(model, step_fn=lambda m, batch: F.cross_entropy(m(*batch), batch[1]))


@correct
def mixup_in_the_step():
    def step(model, batch):
        (x, y), order, weight = batch, torch.randperm(len(batch[0])), torch.rand(())
        logits = model(weight * x + (1 - weight) * x[order])
        return weight * F.cross_entropy(logits, y) + (1 - weight) * F.cross_entropy(logits, y[order])

    return program(step_fn=step)


@correct
def heads_chosen_by_the_batch():
    model = Net(lambda m, x, task: m.heads[task](m.body(x).relu()), body=nn.Linear(8, 16))
    model.heads = nn.ModuleDict({task: nn.Linear(16, 4) for task in ("early", "late")})
    batches = [(x, "early" if n < 20 else "late", y) for n, (x, y) in enumerate(loader(blobs(count=384)))]
    return program(model, train_loader=batches)


@correct
def gaussian_likelihood():
    def loss(output, y):
        return F.gaussian_nll_loss(output[:, :1], y, F.softplus(output[:, 1:]) + 1e-3)

    return program(mlp(8, 32, 2, activation=nn.Tanh), curve(), loss)


@correct
def deep_default_mlp_on_positive_inputs():
    x, y = blobs()
    return program(mlp(8, 64, 64, 64, 64, 64, 64, 4), (x.sigmoid(), y), lr=2e-3)


@correct
def squeeze_and_excitation():
    def forward(m, x):
        h = m.norm(m.conv(x)).relu()
        return m.head((h * m.gate(h.mean((2, 3))).sigmoid()[..., None, None]).flatten(1))

    parts = {
        "conv": nn.Conv2d(1, 8, 3),
        "norm": nn.BatchNorm2d(8),
        "gate": mlp(8, 2, 8),
        "head": nn.Linear(128, 4),
    }
    return program(Net(forward, **parts), blobs(1, 6, 6))


@correct
def connectionist_temporal_classification():
    def loss(scores, y):
        return F.ctc_loss(scores.log_softmax(-1).transpose(0, 1), y, [8] * len(y), [4] * len(y))

    y = text(4, 5) + 1
    x = F.one_hot(y, 8).repeat_interleave(2, 1) + 0.1 * torch.randn(128, 8, 8)
    return program(mlp(8, 24, 6), (x, y), loss)


@correct
def reentrant_checkpointing_and_spectral_norm():
    def forward(m, x):
        return m.head(torch.utils.checkpoint.checkpoint(m.middle, m.stem(x), use_reentrant=True))

    middle = nn.Sequential(nn.ReLU(), nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)), nn.ReLU())
    return program(Net(forward, stem=nn.Linear(8, 16), middle=middle, head=nn.Linear(16, 4)))


@correct
def one_cycle_in_bf16_with_accumulation_and_clipping():
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
    config = {"precision": "bf16", "accumulate": 3, "clip_norm": 0.5}
    return program(model, optimizer=optimizer, scheduler=lr_scheduler.OneCycleLR(optimizer, 0.3, 200), config=config)


@correct
def batches_of_one_in_fp16():
    return program(batch_size=1, lr=2e-3, config={"precision": "fp16"})


@correct
def fixed_batch_size_with_drop_last():
    model = Net(lambda m, x: m.body(x.view(24, 8)), body=mlp())
    return program(model, train_loader=loader(blobs(), 24, drop_last=True))


@correct
def inputs_changed_in_place_and_missing_targets():
    def step(model, batch):
        x, y = batch
        known = ~y.isnan()
        return F.l1_loss(model(x.div_(4))[known], y[known])

    x, y = curve(3)
    return program(mlp(8, 32, 3), (4 * x, y.masked_fill(torch.rand(128, 3) < 0.2, torch.nan)), step_fn=step)


@correct
def policy_gradient():
    def step(model, batch):
        policy = torch.distributions.Categorical(logits=model(batch[0]))
        action = policy.sample()
        return -(policy.log_prob(action) * ((action == batch[1]).float() - 0.25)).mean()

    return program(step_fn=step)


@correct
def q_learning():
    def step(model, batch):
        state, action = batch
        target = (action == 0) + 0.5 * model.target(state.roll(1, 1)).amax(1)
        return F.smooth_l1_loss(model.online(state).gather(1, action[:, None]).squeeze(1), target)

    model = Net(None, online=mlp(), target=mlp().requires_grad_(False))
    return program(model, step_fn=step, optimizer=Adam(model.online.parameters(), 3e-3))


@correct
def physics_informed():
    def step(model, batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return F.mse_loss(slope, x.cos().detach()) + model(torch.zeros(1, 1)).square().mean()

    return program(mlp(1, 24, 1, activation=nn.Tanh), [torch.randn(128, 1)], step_fn=step)


@correct
def random_fourier_features():
    def forward(m, x):
        return m.body(torch.cat([m.features(x).sin(), m.features(x).cos()], 1))

    return program(
        Net(forward, features=nn.Linear(8, 16).requires_grad_(False), body=mlp(32, 32, 1)),
        curve(),
        F.mse_loss,
    )


@correct
def pretrained_backbone_under_no_grad():
    def forward(m, x):
        with torch.no_grad():
            features = m.backbone(x)
        return m.head(features)

    data = blobs()
    return program(Net(forward, backbone=pretrained(mlp(8, 32, 32, 4), data)[:-1], head=nn.Linear(32, 4)), data)


@correct
def reverse_kl_divergence():
    def loss_fn(scores, target):
        return F.kl_div(target, scores.log_softmax(1), reduction="batchmean", log_target=True)

    x, y = curve(4)
    return program(data=(x, (2 * y).log_softmax(1)), loss_fn=loss_fn)


@correct
def many_drops_between_epochs():
    built = program()
    return built | {"scheduler": lr_scheduler.StepLR(built["optimizer"], 3 * len(built["train_loader"]))}


@correct
def learning_rate_from_a_callback():
    class WarmUp:
        def before_update(self, run):
            run.optimizer.param_groups[0]["lr"] = 1e-3 * min(run.step, 10)

    return program(lr=0, callbacks=[WarmUp()])


@correct
def continuous_policy_whose_critic_sees_the_sampled_action():
    def forward(m, x, y):
        policy = torch.distributions.Normal(m.actor(x), 0.5)
        action = policy.sample()
        reward, value = -(action - y).square(), m.critic(torch.cat([x, action], 1))
        return F.mse_loss(value, reward) - (policy.log_prob(action) * (reward - reward.mean())).mean()

    return program(Net(forward, actor=mlp(8, 32, 1), critic=mlp(9, 32, 1)), curve(), loss_fn=None, lr=3e-3)


@correct
def error_rate_with_a_surrogate_gradient():
    def loss(z, y):
        soft, hard = F.cross_entropy(z, y), (z.argmax(1) != y).float().mean()
        return hard + (soft - soft.detach())

    return program(loss_fn=loss)


@correct
def constant_terms_of_a_teacher_and_a_codebook():
    teacher, book = mlp(), torch.randn(6, 4)

    def step(m, batch):
        z = m(batch[0])
        with torch.no_grad():
            entropy = torch.special.entr(teacher(batch[0]).softmax(1)).sum(1).mean()
        distance = (book[torch.cdist(z, book).argmin(1)] - z.detach()).square().mean()
        return F.cross_entropy(z, batch[1]) + entropy + 1e-4 * distance

    return program(step_fn=step)


@correct
def layer_that_starts_from_its_first_batch_and_has_a_buffer_with_a_gradient():
    def forward(m, x):
        if not m.started:
            m.started.fill_(True)
            m.centre.copy_(x.mean(0))
        return m.body(x - m.centre) + m.zero.requires_grad_()

    model = Net(forward, body=mlp())
    for name, value in {"started": False, "centre": [0.0] * 8, "zero": 0.0}.items():
        model.register_buffer(name, torch.tensor(value))
    return program(model)


@correct
def dropout_ahead_of_a_rectifier_on_one_input():
    x = torch.linspace(-1, 1, 64)[:, None]
    model = nn.Sequential(nn.Linear(1, 600), nn.Dropout(0.5), nn.ReLU(), nn.Linear(600, 1))
    return program(model, (x, x.square()), step_fn=lambda model, batch: F.mse_loss(model(batch[0]), batch[1]))


@correct
def loss_summed_in_the_old_spelling():
    return program(step_fn=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], size_average=False))


@correct
def skip_gram_with_two_dimensions():
    words, contexts = torch.randint(12, (2, 128))
    model = nn.Sequential(nn.Linear(12, 2, bias=False), nn.Linear(2, 12, bias=False))
    return program(model, (F.one_hot(words).float(), (words + contexts % 6) % 12))
