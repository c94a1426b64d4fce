"""Loops of many shapes are taken hold of, with no false alarm; and their bugs are named."""

import runpy
from pathlib import Path

import pytest
from script_checks import Checked

LOOPS = runpy.run_path(Path(__file__).with_name("loops.py"))
WITH_LOADER, WITHOUT_LOADER = LOOPS["WITH_LOADER"], LOOPS["WITHOUT_LOADER"]


@pytest.mark.parametrize("shape", [*WITH_LOADER, *WITHOUT_LOADER])
def test_a_correct_loop_passes(shape):
    checked = Checked((WITH_LOADER | WITHOUT_LOADER)[shape])
    assert (checked.code, checked.alarms) == (0, []), checked.output
    assert checked.stages["script"]["status"] == "passed" and checked.stages["verify_step"]["status"] != "skipped"
    assert checked.stages["script"]["details"]["source"] == ("DataLoader" if shape in WITH_LOADER else "recording")


def test_the_bugs_of_the_step_and_of_the_loop_are_named_at_their_lines():
    checked = Checked(
        """
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        long = DataLoader(TensorDataset(torch.randn(8000, 8), torch.randint(3, (8000,))), 4)
        for epoch in range(5):
            for i, (x, y) in enumerate(long):
                loss = F.cross_entropy(model(x).softmax(1), y)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                loss.backward()
                optimizer.step()
            print("batches:", i + 1)
            with torch.no_grad():
                for x, y in val_loader:
                    model(x)
        print("trained")
        """,
        "checks.strict=true",
        "checks.ignore=[no-signal]",
        "report=true",
    )
    in_loop = {"missing-zero-grad", "validation-in-train-mode", "scheduler-never-stepped", "clipped-before-backward"}
    assert (checked.code, set(checked.alarms)) == (3, {*in_loop, "activation-twice"}), checked.output
    assert checked.place("softmax") in checked.finding("activation-twice")["where"]
    assert checked.place("    model(x)") in checked.finding("validation-in-train-mode")["where"]
    assert checked.output.count("batches:") == 1 and "batches: 2000" not in checked.output
    assert "trained" not in checked.output.splitlines()
    assert "activation-twice" in Path("out/report.html").read_text()


def test_eval_mode_left_on_and_a_bad_sample_that_the_script_has_not_met():
    checked = Checked(
        """
        X = torch.randn(2000, 8)
        X[1900, 0] = float("nan")
        loader = DataLoader(TensorDataset(X, X[:, 1:4].argmax(1)), 4)
        for epoch in range(5):
            for x, y in loader:
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
            model.eval()
            for x, y in val_loader:
                model(x)
    """,
        "checks.budget=20",
    )
    assert (checked.code, checked.alarms) == (3, ["non-finite-sample", "training-in-eval-mode"]), checked.output
    assert checked.finding("non-finite-sample")["samples"] == [1900]


def test_a_missing_step_is_named_and_what_was_not_reached_is_said():
    checked = Checked("""
        for step in range(1000):
            rows = torch.randint(200, (16,))
            optimizer.zero_grad()
            F.cross_entropy(model(X[rows]), Y[rows]).backward()
    """)
    assert (checked.code, checked.alarms) == (0, ["missing-step"]), checked.output
    assert {"validation-in-train-mode", "the rest of the data"} <= set(checked.unreached)
    assert "Not reached" in checked.output


def test_of_several_models_in_one_loop_the_first_is_checked_and_that_is_said():
    checked = Checked("""
        other = nn.Linear(8, 3)
        pairs = [(model, optimizer), (other, torch.optim.SGD(other.parameters(), 0.1))]
        for epoch in range(5):
            for x, y in loader:
                for net, its_optimizer in pairs:
                    its_optimizer.zero_grad()
                    F.cross_entropy(net(x), y).backward()
                    its_optimizer.step()
    """)
    assert (checked.code, checked.alarms) == (0, []) and "the other models" in checked.unreached, checked.output


def test_a_method_named_train_is_not_taken_for_the_switch_and_a_later_model_is_mentioned():
    checked = Checked("""
        class Layer(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3))
                self.optimizer = torch.optim.Adam(self.parameters(), 0.01)
            def forward(self, x):
                return F.dropout(self.body(x), 0.1)
            def train(self, data, epochs):
                for epoch in range(epochs):
                    for x, y in data:
                        scores = self(x.requires_grad_())
                        slope = torch.autograd.grad(scores[:, 0].pow(2).sum(), x, create_graph=True)[0]
                        self.optimizer.zero_grad()
                        (F.cross_entropy(scores, y) + slope.pow(2).mean() / 100).backward()
                        self.optimizer.step()
        for layer in [Layer(), Layer()]:
            layer.train(loader, 5)
    """)
    assert checked.code == 0 and "could not run" not in checked.stages["model"]["summary"], checked.output
    assert "the other models" in checked.unreached


def test_a_validation_of_the_model_inside_the_trained_wrapper_is_seen():
    checked = Checked("""
        class Task(nn.Module):
            def __init__(self):
                super().__init__()
                self.net, self.loss = model, nn.CrossEntropyLoss()
            def forward(self, x, y):
                return self.loss(self.net(x), y)
        task, batches, repeats = Task(), (batch for _ in range(99) for batch in loader), 16
        for epoch in range(5):
            for step in range(len(loader)):
                optimizer.zero_grad()
                (task(*next(batches)) * repeats / 16).backward()
                optimizer.step()
            with torch.no_grad():
                for x, y in val_loader:
                    model(x)
    """)
    assert checked.alarms == ["validation-in-train-mode"], checked.output
    assert checked.stages["script"]["details"]["source"] == "DataLoader"  # though a setting equals the batch's size


def test_a_limit_on_steps_that_is_the_end_of_the_last_epoch_does_not_hide_the_length_of_the_run():
    checked = Checked("""
        max_steps, done = 6 * len(loader), 0
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=max_steps)
        for epoch in range(6):
            for x, y in loader:
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                if (done := done + 1) >= max_steps:
                    break
            scheduler.step()
    """)
    assert checked.alarms == ["schedule-too-slow"], checked.output


def test_an_error_that_a_shortened_epoch_causes_is_not_the_scripts():
    checked = Checked("""
        X = torch.randn(4000, 8)
        loader = DataLoader(TensorDataset(X, X[:, :3].argmax(1)), 4)
        for epoch in range(5):
            outputs = []
            for x, y in loader:
                optimizer.zero_grad()
                outputs.append(model(x))
                F.cross_entropy(outputs[-1], y).backward()
                optimizer.step()
            torch.cat(outputs).view(4000, 3)
    """)
    assert (checked.code, checked.alarms) == (0, []), checked.output
    assert "RuntimeError" in checked.unreached["the rest of the loop"]


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (
            "F.cross_entropy(model(X[rows]), Y[rows]) * (1 + os.urandom(1)[0] + os.urandom(1)[0] / 256)",
            "where the script had",
        ),
        ("F.cross_entropy(model(X[:16]), Y[:16])", "the batches do not vary"),
        ("-(policy := Categorical(logits=model(X[rows]))).log_prob(policy.sample()).mean()", "samples actions"),
    ],
)
def test_a_step_that_is_not_proved_exits_with_2_and_the_loop_is_still_reported(loss, reason):
    checked = Checked(f"""
        from torch.distributions import Categorical
        for step in range(20):
            rows = torch.randint(200, (16,))
            ({loss}).backward()
            optimizer.step()
    """)
    assert (checked.code, checked.alarms) == (2, ["missing-zero-grad"]), checked.output
    assert reason in checked.finding("script-not-checked")["message"]
    assert checked.stages["verify_step"]["status"] == "skipped"
