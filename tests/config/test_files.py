"""Settings files as people save them."""

from pathlib import Path

import pytest

from trainkit import SettingsError
from trainkit.config import settings


def test_a_no_break_space_is_named():
    Path("mine.yaml").write_text("recipe:\N{NO-BREAK SPACE}shapes\nmax_steps: 20\n", encoding="utf-8")
    with pytest.raises(SettingsError, match="line 1 has a no-break space"):
        settings.from_file(Path("mine.yaml"))
