"""The strategy that the launch and the settings ask for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainkit.config import Config
from trainkit.parallel.ddp import DDP
from trainkit.parallel.ranks import ProcessGroup, Ranks
from trainkit.parallel.strategy import Strategy

if TYPE_CHECKING:
    from trainkit.engine import Program


def strategy_for(ranks: Ranks, program: Program, config: Config) -> Strategy:
    if not isinstance(ranks, ProcessGroup):
        return Strategy(ranks)
    if config.parallel == "fsdp":
        from trainkit.parallel.fsdp.strategy import FSDP  # here, since torch takes a second to load it

        return FSDP(ranks, program, config)
    return DDP(ranks, program.model)
