import pytest
import torch

from trainkit.analysis.memory import cgroup_allowances, format_bytes, read_memory


def test_a_reading_follows_an_allocation():
    before = read_memory()
    held = torch.ones(64 << 20, dtype=torch.uint8)
    during = read_memory()
    assert during.rss - before.rss > 0.9 * held.nbytes and during.peak_rss >= during.rss
    assert 0 < during.used_share < 1 and format_bytes(during.rss) in str(during)


def test_bytes_as_text():
    assert [format_bytes(n) for n in (0, 1023, 1536, 3 << 30)] == ["0 B", "1023 B", "1.5 KiB", "3.0 GiB"]


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/task", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/job/task",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_the_limit_of_a_control_group_above_ours(tmp_path, line, folder, names):
    (tmp_path / "cgroup").write_text(f"3:cpu:/\n{line}\n")
    for path, limit in ((tmp_path / folder, "1000"), (tmp_path / folder / "task", "max")):
        path.mkdir(parents=True)
        (path / names[0]).write_text(limit)
        (path / names[1]).write_text("900")
        (path / "memory.stat").write_text(f"{names[2]} 300\n")
    assert list(cgroup_allowances(tmp_path / "cgroup", tmp_path)) == [(1000, 400)]
    assert list(cgroup_allowances(tmp_path / "absent", tmp_path)) == []


@pytest.mark.gpu
def test_cuda_memory():
    held = torch.ones(1 << 20, device="cuda:0")
    device = read_memory().devices[0]
    assert held.nbytes <= device.allocated <= min(device.cached, device.peak) <= device.total
