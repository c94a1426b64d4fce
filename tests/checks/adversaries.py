"""Correct programs with phases, each written in the way of a well-known example."""

import copy
import itertools

import torch
import torch.nn.functional as F
from checks.programs import blobs, loader, mlp
from torch import nn
from torch.nn.utils import parametrizations, spectral_norm


def phased(parts, steps, data=None, holds=None, lr=1e-3, **others):
    """`holds` names the parts that each phase's optimizer has, if that is not just the one of its name."""
    model, holds = nn.ModuleDict(parts), holds or {name: [name] for name in steps}
    optimizer = {
        name: torch.optim.Adam(itertools.chain(*(model[part].parameters() for part in held)), lr, (0.5, 0.999))
        for name, held in holds.items()
    }
    return {"model": model, "optimizer": optimizer, "step_fn": steps, "train_loader": loader(data or blobs())} | others


def fakes(model, batch):
    return model["g"](torch.randn(len(batch[0]), 4))


def bce(scores, label):
    return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))


def critic_loss(model, batch):
    return bce(model["d"](batch[0]), 1) + bce(model["d"](fakes(model, batch).detach()), 0)


def generator_loss(model, batch):
    return bce(model["d"](fakes(model, batch)), 1)


def gan(d=critic_loss, g=generator_loss, parts=None, **others):
    return phased({"g": mlp(4, 32, 8), "d": mlp(8, 32, 1)} | (parts or {}), {"d": d, "g": g}, **others)


def minimax():
    return gan(g=lambda model, batch: -bce(model["d"](fakes(model, batch)), 0))


def _convolutional(norm=lambda layer: layer):
    g = nn.Sequential(
        nn.Unflatten(1, (4, 1, 1)),
        *(nn.ConvTranspose2d(4, 16, 4, bias=False), nn.BatchNorm2d(16), nn.ReLU(True)),
        *(nn.ConvTranspose2d(16, 1, 4, 2, 1, bias=False), nn.Tanh()),
    )
    d = nn.Sequential(
        *(norm(nn.Conv2d(1, 8, 4, 2, 1, bias=False)), nn.LeakyReLU(0.2, True)),
        *(norm(nn.Conv2d(8, 16, 4, 2, 1, bias=False)), nn.BatchNorm2d(16), nn.LeakyReLU(0.2, True)),
        *(norm(nn.Conv2d(16, 1, 2, bias=False)), nn.Flatten(0)),
    )
    images, labels = blobs(1, 8, 8, count=136)
    return {"parts": {"g": g, "d": d}, "data": (images.tanh(), labels)}


def dcgan():
    """As in PyTorch's tutorial, the generator's phase reuses the fakes that the critic's has made."""
    kept, criterion = {}, nn.BCELoss()

    def d(model, batch):
        kept["fake"], real = fakes(model, batch), torch.ones(len(batch[0]))
        on_fakes = criterion(model["d"](kept["fake"].detach()).sigmoid(), 1 - real)
        return criterion(model["d"](batch[0]).sigmoid(), real) + on_fakes

    def g(model, batch):
        return criterion(model["d"](kept.pop("fake")).sigmoid(), torch.ones(len(batch[0])))

    return gan(d, g, **_convolutional())


def _wasserstein(model, batch):
    return -model["d"](fakes(model, batch)).mean()


def hinge(norm=spectral_norm):
    def d(model, batch):
        with torch.no_grad():
            fake = fakes(model, batch)
        return F.relu(1 - model["d"](batch[0])).mean() + F.relu(1 + model["d"](fake)).mean()

    return gan(d, _wasserstein, **_convolutional(norm))


def parametrised_hinge():
    return hinge(parametrizations.spectral_norm)


def wgan_gp():
    def d(model, batch):
        real, fake, share = batch[0], fakes(model, batch).detach(), torch.rand(len(batch[0]), 1)
        between = (share * real + (1 - share) * fake).requires_grad_()
        (slope,) = torch.autograd.grad(model["d"](between).sum(), between, create_graph=True)
        return model["d"](fake).mean() - model["d"](real).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()

    return gan(d, _wasserstein)


def toggling():
    """As in StyleGAN's code, each phase switches the other network's gradients off."""

    def only(name, loss):
        def step(model, batch):
            model.requires_grad_(False)[name].requires_grad_(True)
            return loss(model, batch)

        return step

    return gan(only("d", critic_loss), only("g", generator_loss))


def infogan():
    """Two optimizers hold each network, and each phase leaves one of the critic's heads unused."""

    def score(model, x):
        return model["real"](model["trunk"](x))

    def d(model, batch):
        return bce(score(model, batch[0]), 1) + bce(score(model, fakes(model, batch).detach()), 0)

    def info(model, batch):
        noise = torch.randn(len(batch[0]), 4)
        return F.mse_loss(model["code"](model["trunk"](model["g"](noise))), noise[:, :2])

    trunk = nn.Sequential(nn.Linear(8, 32), nn.ReLU())
    parts = {"g": mlp(4, 32, 8), "trunk": trunk, "real": nn.Linear(32, 1), "code": nn.Linear(32, 2)}
    steps = {"g": lambda model, batch: bce(score(model, fakes(model, batch)), 1), "d": d, "info": info}
    return phased(parts, steps, holds={"g": ["g"], "d": ["trunk", "real", "code"], "info": list(parts)})


def actor_critic():
    def policy(model, state):
        return torch.distributions.Normal(model["actor"](state), 0.1)

    def critic(model, batch):
        state, action, reward, after = batch
        with torch.no_grad():
            target = reward + 0.9 * model["target"](torch.cat([after, policy(model, after).sample()], 1))
        return F.mse_loss(model["critic"](torch.cat([state, action], 1)), target)

    def actor(model, batch):
        return -model["critic"](torch.cat([batch[0], policy(model, batch[0]).rsample()], 1)).mean()

    state, action, value = torch.randn(128, 8), torch.randn(128, 2), mlp(10, 32, 1)
    parts = {"actor": mlp(8, 32, 2), "critic": value, "target": copy.deepcopy(value).requires_grad_(False)}
    data = state, action, -(state[:, :2] - action).square().mean(1, keepdim=True), state.roll(1, 0)
    return phased(parts, {"critic": critic, "actor": actor}, data)


def autoencoder():
    def reconstruct(model, batch):
        output = model["ae"](batch[0])
        loss = F.l1_loss(output, batch[0]) + 0.1 * bce(model["d"](output), 1)
        return {"loss": loss, "prediction": output, "target": batch[0]}

    def d(model, batch):
        return bce(model["d"](batch[0]), 1) + bce(model["d"](model["ae"](batch[0]).detach()), 0)

    parts, x = {"ae": mlp(8, 32, 4, 32, 8), "d": mlp(8, 32, 1)}, blobs(count=160)[0]
    others = {"val_loader": loader((x[128:],)), "metrics": {"error": F.mse_loss}}
    return phased(parts, {"ae": reconstruct, "d": d}, (x[:128],), **others)


CORRECT = (minimax, dcgan, hinge, parametrised_hinge, wgan_gp, toggling, infogan, actor_critic, autoencoder)
