"""How much source there is to read: in all, to import the trainer, and along one healthy step.

python scripts/size.py
"""

import ast
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import trainkit

SOURCE = Path(trainkit.__file__).parent


def statements() -> Counter[str]:
    """Lines would reward packing."""
    counts: Counter[str] = Counter()
    for node in (node for path in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))):
        match node:
            case ast.Import() | ast.ImportFrom():
                counts["imports"] += 1
            case ast.Expr(ast.Constant()):
                counts["docstrings"] += 1
            case ast.Assign(value=ast.Call(ast.Name("Code"))):
                counts["entries of the registry"] += 1
            case ast.stmt():
                counts["logic"] += 1
    return counts


def imported_by_trainer() -> set[Path]:
    """Call it before anything else loads more of trainkit."""
    import trainkit.trainer  # noqa: F401

    return {Path(module.__file__) for name, module in sys.modules.items() if name.startswith("trainkit")}


def on_a_healthy_step() -> set[Path]:
    """The files in which any function runs, from the end of step 20 to the end of step 21."""
    files = set()

    class Trace:
        def on_step(self, run, metrics):
            note = lambda frame, *_: files.add(Path(frame.f_code.co_filename))  # noqa: E731
            sys.setprofile(note if run.step == 20 else None)

    model, x = torch.nn.Linear(4, 3), torch.randn(400, 4)
    loader = DataLoader(list(zip(x, x[:, :3].argmax(1), strict=True)), batch_size=4)
    optimizer, loss_fn = torch.optim.SGD(model.parameters(), 0.1), torch.nn.CrossEntropyLoss()
    with tempfile.TemporaryDirectory() as folder:
        config = {"run_dir": folder, "max_steps": 22, "report": False, "verbose": 0}
        trainkit.Trainer(model, optimizer, loader, loss_fn, callbacks=[Trace()], config=config).fit()
    return {path for path in files if path.is_relative_to(SOURCE)}


def lines(paths) -> int:
    return sum(bool(line.strip()) for path in paths for line in path.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    counts = statements()
    print(f"{counts.total():,} statements: {', '.join(f'{n:,} {kind}' for kind, n in counts.most_common())}")
    for name, paths in (("import trainkit.trainer", imported_by_trainer()), ("a healthy step", on_a_healthy_step())):
        print(f"{name}: {len(paths)} files, {lines(paths):,} lines that are not blank")
