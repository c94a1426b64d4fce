"""A crash of the script's is explained as a failed step is."""

import pytest
from script_checks import Checked

LOOP = """
        for epoch in range(5):
            for x, y in loader:
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
"""


@pytest.mark.parametrize("sample", [7, 70])
def test_a_bad_label_is_named_with_its_sample_in_the_first_batch_or_a_later_one(sample):
    checked = Checked(f"\n        Y[{sample}], loader = 5, DataLoader(loader.dataset, 16){LOOP}")
    assert (checked.code, checked.alarms) == (3, ["label-out-of-range"]), checked.output
    found = checked.finding("label-out-of-range")
    assert found["samples"] == [sample] and found["evidence"]["operation"] == "cross_entropy"
    assert checked.place("cross_entropy") in found["where"]


def test_so_it_is_in_a_validation_that_comes_first():
    checked = Checked(f"""
        VY[20] = 3
        with torch.inference_mode():
            print(sum(F.nll_loss(model(x), y) for x, y in val_loader)){LOOP}""")
    found = checked.finding("label-out-of-range")
    assert (checked.code, found["samples"], found["where"]) == (3, [20], ["batch[1]", checked.place("nll_loss")])
    assert found["message"].startswith("Validation sample 20 has label 3")


def test_a_sample_that_a_worker_cannot_load_is_named():
    checked = Checked(f"""
        class Rows(TensorDataset):
            def __getitem__(self, index):
                if index == 5:
                    raise ValueError("a broken file")
                return X[index], Y[index]
        loader = DataLoader(Rows(X), 16, num_workers=1){LOOP}""")
    found = checked.finding("unreadable-sample")
    assert (checked.code, found["samples"], found["where"]) == (3, [5], [checked.place("a broken file")])


def test_a_crash_that_the_script_catches_names_the_layer_and_the_operation():
    checked = Checked("""
        model[3] = nn.Linear(30, 3)
        try:
            for i in range(0, 200, 16):
                F.cross_entropy(model(X[i:i+16]), Y[i:i+16]).backward()
        except Exception:
            sys.exit(1)
    """)
    found = checked.finding("exception")
    assert (checked.code, found["where"]) == (3, ["3", checked.place("cross_entropy")])
    assert found["evidence"]["operation"] == "linear" and "[16, 32]" in found["evidence"]["inputs"]


def test_a_state_that_keeps_its_graph_is_named():
    checked = Checked("""
        cell, state = nn.RNNCell(8, 3), None
        optimizer = torch.optim.SGD(cell.parameters(), 0.1)
        for x, y in zip(X.split(20), Y.split(20)):
            state = cell(x, state)
            loss = F.cross_entropy(state, y)
            loss.backward()
            optimizer.step()
    """)
    assert checked.code == 3 and checked.finding("state-not-detached")["where"][0] == "state"


def test_a_crash_in_the_set_up_has_its_line_and_runs_nothing_twice():
    checked = Checked(f"""
        model(X)
        print("set up")
        torch.cat([X, Y[:, None].view(4, -1)]){LOOP}""")
    found = checked.finding("exception")
    assert (checked.code, found["where"], found["evidence"]["operation"]) == (3, [checked.place("torch.cat")], "cat")
    assert checked.output.count("set up") == 1
