"""Ways to give a kernel an index or a probability. Each is sound if `i` is [0, 2], and not if it is [0, 3]."""

import torch
import torch.nn.functional as F

# `x` has two rows of three.
WAYS = {
    "cross_entropy": lambda x, i: F.cross_entropy(x, i),
    "smoothed": lambda x, i: F.cross_entropy(x, i, label_smoothing=0.1),
    "over positions": lambda x, i: F.cross_entropy(x.T[None], i[None]),
    "negative label": lambda x, i: F.nll_loss(x, 2 - i),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x, i),
    "embedding": lambda x, i: F.embedding(i, x.T),
    "embedding with max_norm": lambda x, i: F.embedding(i, x.T.clone(), max_norm=1.0),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x.T.contiguous()),
    "one_hot": lambda x, i: x * F.one_hot(i, 3),
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "scatter": lambda x, i: x.scatter(1, i[:, None], 1.0),
    "scatter_add_": lambda x, i: x.clone().scatter_add_(-1, i[:, None], x[:, :1]),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[:, None], x, "amax"),
    "index_select": lambda x, i: x.index_select(1, i),
    "index_add": lambda x, i: x.index_add(1, i, x[:, :2]),
    "index_copy": lambda x, i: x.index_copy(1, i, x[:, :2]),
    "index_fill": lambda x, i: x.index_fill(1, i, 1.0),
    "subscript": lambda x, i: x[:, i],
    "negative subscript": lambda x, i: x[:, -1 - i],
    "mask, then subscript": lambda x, i: x[i >= 0, i],
    "assignment": lambda x, i: x.clone().index_put_((i * 0, i), x[0, 0]),
    "take": lambda x, i: x.take(2 * i),
    "probability": lambda x, i: F.binary_cross_entropy(x[:, 0] * 0 + i / 2, x[:, 0].detach() * 0),
    "binary target": lambda x, i: F.binary_cross_entropy(x[:, 0].sigmoid(), i / 2),
    "multinomial": lambda x, i: x * torch.multinomial(2.0 - i, 1),
}


def outcome(way, last, device):
    """The value and the gradient, or else the type and the text of the error."""
    x = torch.arange(6.0).view(2, 3).to(device).requires_grad_()
    try:
        value = WAYS[way](x, torch.tensor([0, last]).to(device)).sum()
        value.backward()
        return round(value.item(), 4), x.grad.cpu().round(decimals=4).tolist()
    except (IndexError, RuntimeError) as error:
        return type(error), str(error)
