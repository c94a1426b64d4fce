"""A check leaves the user's files as they were, and starts no tracked run."""

import shutil
from pathlib import Path

import pytest
from script_checks import Checked

HARM = """
        import glob, io, logging, shutil, tarfile, numpy, safetensors.torch
        from os import remove
        from pathlib import Path
        from torch.utils.tensorboard import SummaryWriter
        def harm(folder):
            os.chdir(folder)
            print("new", file=open("written", "w"))
            with open("appended", "a") as file:
                file.write("+")
            assert Path("appended").read_text() == "old+"
            os.write(os.open("opened", os.O_WRONLY), b"new")
            torch.save(model.state_dict(), "saved")
            model.load_state_dict(torch.load("saved"))
            safetensors.torch.save_file(model.state_dict(), "safe")
            assert safetensors.torch.load_file("safe")
            torch.jit.script(nn.ReLU()).save("scripted")
            numpy.zeros(3).tofile("array")
            numpy.savetxt("array", [7])
            assert numpy.loadtxt("array") == 7
            tarfile.open("archive", "w").close()
            shutil.copy("written", "copied")
            os.link("saved", "hard")
            model.load_state_dict(torch.load("hard"))
            os.unlink("hard")
            os.link("removed", "hard")
            Path("hard").write_text("new")
            os.unlink("hard")
            remove("removed")
            assert not os.path.exists("removed") and "removed" not in os.listdir()
            os.rename("renamed", "renamed.bak")
            assert Path("renamed.bak").read_text() == "old"
            Path("renamed.bak").write_text("new")
            Path("partial").write_text("new")
            os.replace("partial", "replaced")
            os.unlink("link")
            os.symlink(os.path.abspath("kept"), "link")
            Path("link/inner").write_text("new")
            shutil.rmtree("tree")
            os.makedirs("tree/deeper")
            Path("tree/inner").write_text("new")
            assert sorted(glob.glob("tree/*")) == ["tree/deeper", "tree/inner"]
            os.mkdir("staging")
            Path("staging/weights").write_text("new")
            os.rename("staging", "checkpoint")
            assert Path("checkpoint/weights").read_text() == "new"
            shutil.rmtree("checkpoint")
            os.chdir("..")
        harm("before")
        os.mkdir("cache")
        Path("cache/download.part").write_text("data")
        os.rename("cache/download.part", "cache/download")
        logging.basicConfig(filename="new.log", level=logging.INFO)
        sys.stdout = open("old.log", "w")
        writer = SummaryWriter("runs/first")
        try:
            for epoch in range(5):
                for x, y in loader:
                    optimizer.zero_grad()
                    F.cross_entropy(model(x), y).backward()
                    optimizer.step()
                harm("during")
                os.makedirs("checkpoints/1")
                torch.save(model, "checkpoints/1/best.pt")
                writer.add_scalar("loss", 1.0)
                writer.flush()
        finally:
            os.system("touch finally")
"""
NAMES = (
    "written appended opened saved safe scripted array archive copied removed renamed replaced tree/inner kept/inner"
)


def contents():
    files = (path for path in Path().rglob("*") if not path.parts[0].startswith((".process", "out", "train.py")))
    return {str(path): path.is_file() and path.read_bytes() for path in files}


def test_no_way_of_writing_harms_a_file():
    for name in NAMES.split():
        Path("before", name).parent.mkdir(exist_ok=True)
        Path("before", name).write_text("old")
    Path("before/link").symlink_to("tree")
    shutil.copytree("before", "during", symlinks=True)
    Path("old.log").write_text("old")
    before = contents()
    checked = Checked(HARM)
    assert (checked.code, checked.alarms) == (0, []), checked.output
    assert "the rest of the loop" not in checked.unreached
    assert contents() == before | {"cache": False, "cache/download": b"data"}
    files = checked.stages["script"]["details"]["files"]
    assert {"before/saved", "during/safe", "checkpoints/1/best.pt", "old.log", "new.log"} <= set(files["diverted"])
    assert {"before/tree", "during/removed"} <= set(files["not removed"]) and files["created"] == ["cache/download"]
    assert "cache/download" in checked.output


def test_a_write_that_cannot_be_diverted_is_stopped():
    Path("log").write_text("old")
    checked = Checked("import io\nio.FileIO('log', 'w')")
    assert (checked.code, checked.alarms, Path("log").read_text()) == (2, [], "old")


@pytest.mark.slow
def test_no_tracked_run_is_started():
    pytest.importorskip("wandb"), pytest.importorskip("mlflow")
    checked = Checked("""
        import mlflow, wandb
        run = wandb.init(mode="offline", config={"size": 3})
        print("disabled:", run.disabled, wandb.config.size)
        mlflow.set_tracking_uri("file://" + os.path.abspath("store"))
        mlflow.set_experiment("mine")
        mlflow.log_metric("loss", 1.0)
    """)
    assert "disabled: True 3" in checked.output and "without a call of backward" in checked.output
    assert (checked.code, contents()) == (2, {})
