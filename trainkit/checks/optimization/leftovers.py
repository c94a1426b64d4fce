"""A phase that uses what an earlier one kept from its batch, although a step has several batches."""

from collections.abc import Sequence

from trainkit.data import Batch
from trainkit.failure.buffers import BufferBackup
from trainkit.findings import Code, check
from trainkit.preflight import Lab, Results

PHASE_READS_LAST_BATCH = Code(
    "phase-reads-last-batch",
    severity="warning",
    stage="verify_step",
    means="a phase uses a tensor that an earlier one kept, such as the fake images. With `accumulate`, each phase runs "
    "all its batches before the next begins, so it gets that of the last batch every time.",
    measured="the phase's loss on one batch changes if the earlier phases ran on another, and is just the same as that "
    "if they ran on both.",
    fix="compute the tensor again in each phase, or set `accumulate=1`.",
    limits="only the last batch's tensor may be wanted.",
    about_learning=False,
)


@check("verify_step", cost=1, needs_step=False)
def check_leftovers(lab: Lab) -> Results:
    if lab.config.accumulate == 1 or lab is lab.whole.phases[0] or len(lab.observations) < 2:
        return
    first, second = (trace.batch for trace in lab.observations[:2])

    def loss_after(window: Sequence[Batch]) -> float:
        lab.reset()
        buffers = BufferBackup(lab.model)  # a spectral norm's, which every pass moves, are no leftovers
        lab.lead_up(window)
        buffers.restore()
        return lab.step.forward(first.copy()).loss.item()

    if loss_after([first, second]) == loss_after([second]) != loss_after([first]) == loss_after([first]):
        yield PHASE_READS_LAST_BATCH.finding(
            f"It uses a tensor that an earlier phase keeps from its batch. With accumulate={lab.config.accumulate}, "
            "that phase has run all its batches by then, so every batch gets the last one's tensor.",
            ["accumulate"],
            help="Compute it again in this phase, or set accumulate=1.",
        )
