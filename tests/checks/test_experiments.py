"""The experiments on the loss and on the model find a family of bugs each, and leave its look-alikes alone."""

import pytest
import torch
import torch.nn.functional as F
from checks.programs import Net, blobs, checked, curve, mlp, program, warnings_of
from torch import nn

both = pytest.mark.parametrize("broken", [True, False])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def dice(shares, target):
    return 2 * (shares * target).sum() / (shares.sum() + target.sum())


def through_a_buffer(out, y):
    errors = torch.zeros_like(y)
    errors[:].copy_((out - y).cosh())
    return errors.log().mean()


def tags():
    x, y = curve(6)
    return x, (y > 0).float()


@pytest.mark.parametrize(
    ("data", "loss_fn", "codes"),
    [
        (lambda: curve(6), lambda out, y: F.cosine_similarity(out, y).mean(), ["loss-maximised"]),
        (lambda: curve(6), lambda out, y: -F.cosine_similarity(out, y).mean(), []),
        (lambda: curve(6), lambda out, y: -(out - y).square().mean(), ["loss-maximised"]),
        (lambda: curve(6), lambda out, y: (out - y).mean().abs(), ["loss-prefers-constant"]),
        (lambda: curve(6), lambda out, y: (out - y).cosh().log().mean(), []),
        (lambda: curve(6), through_a_buffer, []),
        (tags, lambda out, y: dice(out.sigmoid(), y), ["loss-maximised"]),
        (tags, lambda out, y: 1 - dice(out, y), ["not-probabilities"]),
        (tags, lambda out, y: 1 - dice(out.sigmoid(), y), []),
        (tags, lambda out, y: -(y * F.logsigmoid(out)).mean(), ["loss-prefers-constant"]),
        (tags, lambda out, y: (1 - y * out).relu().mean(), ["loss-prefers-constant"]),
        (tags, lambda out, y: (1 - (2 * y - 1) * out).relu().mean(), []),
    ],
)
def test_the_loss_is_least_where_the_prediction_is_right(data, loss_fn, codes):
    assert warnings_of(program(mlp(8, 16, 6), data(), loss_fn), "verify_step") == codes


@pytest.mark.parametrize(("weight", "codes"), [(3.0, ["penalty-swamps-task"]), (1e-4, [])])
def test_a_penalty_that_swamps_the_task(weight, codes):
    def step_fn(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        loss += weight * sum(p.abs().sum() for p in model.parameters())
        return loss

    assert warnings_of(program(step_fn=step_fn), "check_flow") == codes


@pytest.mark.parametrize(
    ("forward", "slope", "codes"),
    [
        (torch.tanh, lambda x: 1 - x.tanh() ** 2, []),
        (torch.tanh, lambda x: 1 - x**2, ["wrong-backward"]),
        (F.silu, torch.sigmoid, ["wrong-backward"]),
        (torch.relu, lambda x: x > 0, []),
        (torch.sign, lambda x: x.abs() < 1, []),  # straight through
        (torch.clone, lambda x: -0.1, []),  # gradient reversal
    ],
)
def test_a_backward_of_ones_own(forward, slope, codes):
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * slope(*ctx.saved_tensors)

    model = Net(lambda m, x: m.head(Own.apply(m.first(x))), first=nn.Linear(8, 16), head=nn.Linear(16, 4))
    assert warnings_of(program(model), "check_flow") == codes


@both
def test_one_input_is_read_in_place_of_another(broken):
    model = Net(lambda m, a, b: m.left(a) + m.right(a if broken else b), left=mlp(), right=mlp())
    x, y = blobs()
    assert warnings_of(program(model, (x, torch.randn_like(x), y)), "model") == ["input-unused"] * broken


@both
def test_a_recurrent_layers_first_output_is_taken_for_its_last(broken):
    layers = {"rnn": nn.GRU(5, 8, batch_first=True), "head": nn.Linear(8, 4)}
    model = Net(lambda m, x: m.head(m.rnn(x)[0][:, 0 if broken else -1]), **layers)
    assert warnings_of(program(model, blobs(6, 5)), "model") == ["reads-one-position"] * broken


@both
def test_an_initialisation_that_reaches_the_pretrained_weights(broken, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).save_pretrained(tmp_path / "bert")
    parts = {"bert": transformers.BertModel.from_pretrained(tmp_path / "bert"), "head": nn.Linear(16, 4)}
    model = Net(lambda m, ids: m.head(m.bert(ids).pooler_output), **parts)
    for parameter in (model if broken else model.head).parameters():
        nn.init.normal_(parameter, std=0.1)
    ids = torch.randint(1, 20, (64, 6))
    assert warnings_of(program(model, (ids, ids[:, 0] % 4)), "model") == ["pretrained-weights-lost"] * broken


@pytest.mark.parametrize(
    ("scale", "codes"), [(255, ["target-out-of-reach"]), (3, ["targets-not-probabilities"]), (1, [])]
)
def test_an_unscaled_mask_in_a_loss_of_ones_own(scale, codes):
    x = torch.randn(32, 1, 8, 8)
    built = program(nn.Conv2d(1, 1, 1), (x, scale * (x > 0).float()), lambda out, y: 1 - dice(out.sigmoid(), y))
    assert warnings_of(built, "verify_step") == codes


@pytest.mark.parametrize(("scale", "codes"), [(5.0, ["target-out-of-reach"]), (0.5, [])])
def test_a_recurrent_layer_as_the_last(scale, codes):
    x = torch.randn(64, 6, 1)
    model = Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(1, 1, batch_first=True))
    assert warnings_of(program(model, (x, scale * x.tanh().roll(1, 0)), F.mse_loss), "verify_step") == codes


@pytest.mark.parametrize(
    ("make", "use", "codes"),
    [
        (lambda: torch.randn(8, 8), lambda x, w: x @ w, ["tensor-not-a-parameter"]),
        (lambda: torch.rand(8, 8), lambda x, w: x @ w.T, ["tensor-not-a-parameter"]),
        (lambda: torch.zeros(8), lambda x, w: x + w, ["tensor-not-a-parameter"]),
        (lambda: nn.Parameter(torch.randn(8, 8)), lambda x, w: x @ w, []),
        (lambda: torch.randn(8, 8), lambda x, w: (6.28 * x @ w).sin(), []),  # random frequencies
        (lambda: (torch.arange(8)[:, None] / torch.arange(1, 9)).sin(), lambda x, w: x @ w, []),  # a formula
        (lambda: torch.zeros(8), lambda x, w: x + w.add_(0.01), []),  # it is kept up by hand
    ],
)
def test_a_weight_that_is_a_plain_tensor(make, use, codes):
    model = Net(lambda m, x: m.body(use(x, m.table)), table=make(), body=mlp())
    assert warnings_of(program(model), "model") == codes


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda m, x: m.last(m.first(x * 0)), "its input is all zeros"),
        (lambda m, x: m.last(m.first(x) * 0 + x), "stops at mul"),
        (lambda m, x: m.last((m.first(x) + 1e3).sigmoid() + x), "which is flat for its inputs"),
        (lambda m, x: m.last(m.norm(m.first(x)[..., None])[..., 0] + x), "layer_norm over an axis of size 1"),
    ],
)
def test_where_a_gradient_stops(forward, cause):
    model = Net(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 4), norm=nn.LayerNorm(1))
    assert cause in str(checked(program(model), "check_flow"))


@pytest.mark.parametrize(("steps", "codes"), [(6, ["zero-gradient"]), (1, [])])
def test_a_recurrent_layer_that_is_given_no_state(steps, codes):
    def forward(m, x):
        return m.head(sum(m.rnn(x[None, :, step])[0][0] for step in range(steps)))

    model = Net(forward, rnn=nn.GRU(5, 8), head=nn.Linear(8, 4))
    assert warnings_of(program(model, blobs(6, 5)), "check_flow") == codes


def test_a_formula_with_no_layers_is_checked_like_any_model():
    model = Net(lambda m, x: m.a * x + m.b, a=nn.Parameter(torch.ones(1)), b=nn.Parameter(torch.zeros(1)))
    x = 300 * torch.randn(128, 1)
    assert "unscaled-input" in warnings_of(program(model, (x, x / 300), F.mse_loss), "data scan")


def test_a_regression_loss_may_get_the_target_first():
    report = checked(program(mlp(8, 16, 1), curve(), lambda out, y: F.mse_loss(y, out)), "overfit sweep")
    assert report.stages[0].status == "passed"


@both
def test_a_bidirectional_layer_that_is_read_at_its_last_position(broken):
    def forward(m, x):
        outputs, final = m.rnn(x)
        return m.head(outputs[:, -1] if broken else torch.cat(list(final), 1))

    model = Net(forward, rnn=nn.GRU(5, 8, batch_first=True, bidirectional=True), head=nn.Linear(16, 4))
    assert ("read only at its last position" in str(checked(program(model, blobs(6, 5)), "check_flow"))) == broken


@pytest.mark.parametrize(("is_linear", "codes"), [(False, ["no-activation"]), (True, [])])
def test_two_layers_with_no_activation(is_linear, codes):
    x = torch.randn(256, 2).sign() + 0.1 * torch.randn(256, 2)
    y = (x[:, 0] if is_linear else x.prod(1)) > 0
    built = program(mlp(2, 16, 2, activation=nn.Identity), (x, y.long()))
    assert warnings_of(built, "overfit sweep", "model") == codes


def test_twin_critics_with_a_field_that_they_do_not_need():
    def step_fn(model, batch):
        return sum(F.mse_loss(value, batch[2]) for value in model(*batch[:2]))

    model = Net(lambda m, now, later: (m.one(now), m.two(now)), one=mlp(8, 16, 1), two=mlp(8, 16, 1))
    x, y = curve()
    for seed in range(4):
        assert warnings_of(program(model, (x, x.roll(1, 0), y), step_fn=step_fn), "model", seed=seed) == []


def test_a_restart_after_every_other_epoch_is_no_rebound():
    built = program()
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(built["optimizer"], 2)
    assert warnings_of(built | {"scheduler": scheduler}, "schedule", schedule_every="epoch") == []
