"""The command line, and the scripts that leave their loop to a framework."""

import re
from pathlib import Path

import pytest
from processes import Process
from script_checks import Checked, command_line

from trainkit.check import main


def test_the_help_says_what_a_check_cannot_stop(capsys):
    assert main(["--help"]) == 0
    text = capsys.readouterr().out
    assert "no sandbox" in text and "subprocess" in text and "checks.strict" in text


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["trian.py"], "did you mean train.py?"),
        (["checks.strickt=true", "train.py"], "did you mean checks.strict?"),
        (["epochs=3"], "leaves epochs for the script to decide"),
        (["--lr", "1", "train.py"], "go after its name"),
        (["checks.strict=true"], "name the script"),
        (["-m"], "name the script"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(arguments, complaint, capsys):
    Path("train.py").touch()
    assert main(arguments) == 2
    assert complaint in capsys.readouterr().err


def test_the_readmes_example_gives_what_it_shows():
    root = Path(__file__).parents[3]
    process = Process(command_line, "checks.budget=3", str(root / "examples/train.py")).wait()
    shown = re.search(r"trainkit.check examples/train.py\n(.*?)```", (root / "README.md").read_text(), re.DOTALL)[1]
    headlines = re.findall(r"^warning\[.*", shown, re.MULTILINE)
    assert process.code == 0 and headlines and all(line in process.output for line in headlines), process.output
    assert [path.name for path in Path().iterdir() if not path.name.startswith(".process")] == []


def test_a_module_gets_its_arguments_and_its_package_and_may_change_the_folder():
    Path("project").mkdir()
    Path("project/sizes.py").write_text("EPOCHS = 1")
    checked = Checked(
        """
        from .sizes import EPOCHS
        assert sys.argv[1:] == ["lr=1", "--help"] and __name__ == "__main__"
        os.chdir("project")
        for epoch in range(EPOCHS):
            for x, y in loader:
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
        print("uploading")
        """,
        name="project/__main__.py",
        command=["-m", "project", "lr=1", "--help"],
    )
    assert (checked.code, checked.alarms) == (0, []) and "uploading" not in checked.output


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("import argparse\nargparse.ArgumentParser().parse_args(['--wrong'])", "exited with 2"),
        ("torch.multiprocessing.spawn(print, nprocs=2)", "ranks of its own"),
        ("for x, y in loader:\n F.cross_entropy(model(X[:9]), Y[:9]).backward()\n optimizer.step()", "do not vary"),
    ],
)
def test_a_script_that_does_not_train_here_is_not_passed(text, reason):
    checked = Checked(text)
    assert checked.code == 2 and reason in checked.finding("script-not-checked")["message"]


def test_updates_with_no_backward_are_named():
    checked = Checked("for x, y in loader:\n F.cross_entropy(model(x), y)\n optimizer.step()")
    assert (checked.code, checked.alarms) == (2, ["step-without-gradient"]), checked.output


@pytest.mark.slow
def test_lightning_is_checked_and_leaves_no_logs():
    pytest.importorskip("lightning")
    checked = Checked("""
        import lightning
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = model
            def training_step(self, batch, index):
                loss = F.cross_entropy(self.net(batch[0] + torch.randn_like(batch[0]) / 10).softmax(1), batch[1])
                self.log("loss", loss)
                return loss
            def configure_optimizers(self):
                return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step"}]
        lightning.Trainer(max_epochs=3, accumulate_grad_batches=2, accelerator="cpu").fit(Module(), loader)
    """)
    assert (checked.code, checked.alarms) == (0, ["activation-twice", "schedule-decays-early"]), checked.output
    assert not Path("lightning_logs").exists()


@pytest.mark.slow
def test_fabric_is_checked_in_mixed_precision():
    pytest.importorskip("lightning")
    checked = Checked("""
        from lightning.fabric import Fabric
        fabric = Fabric(accelerator="cpu", precision="bf16-mixed")
        model, optimizer = fabric.setup(model, optimizer)
        scheduler, step = torch.optim.lr_scheduler.LinearLR(optimizer.optimizer, 1, 0, 100), 0
        for epoch in range(1000):
            for x, y in fabric.setup_dataloaders(loader):
                optimizer.zero_grad()
                fabric.backward(F.cross_entropy(model(x).relu(), y))
                optimizer.step()
                scheduler.step()
                if (step := step + 1) >= 100:  # so the schedule fits
                    sys.exit()
    """)
    assert (checked.code, checked.alarms) == (0, ["activation-on-logits"]), checked.output
    assert "3" in checked.finding("activation-on-logits")["where"]


@pytest.mark.slow
def test_transformers_trainer_is_checked_and_its_checkpoints_are_kept():
    pytest.importorskip("transformers")
    Path("saved/checkpoint-1").mkdir(parents=True)
    Path("saved/checkpoint-1/model.safetensors").write_text("old")
    checked = Checked("""
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2)).save_pretrained("base")
        model = GPT2LMHeadModel.from_pretrained("base")
        rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(20, (64, 8))]
        settings = TrainingArguments(
            "saved", learning_rate=1e-3, gradient_accumulation_steps=2, save_steps=1, save_total_limit=1, use_cpu=True
        )
        Trainer(model, settings, train_dataset=rows).train()
    """)
    assert (checked.code, checked.alarms) == (0, []), checked.output
    assert [path.read_text() for path in Path("saved").rglob("*.*")] == ["old"]
