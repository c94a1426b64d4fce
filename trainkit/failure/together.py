"""With a sharded model, the rank that fails can save and explain nothing without the others."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from trainkit.failure import devices, peers
from trainkit.findings import best_effort, logger
from trainkit.storage.session import Session


def meet(session: Session, claim: peers.Claim, error: Exception) -> int | None:
    """Brings the ranks together after an exception on any. Returns the one that failed first.

    It is None if some shards are gone: if a rank does not come, or can no longer use its device.
    """
    is_first = not peers.is_lost_peer(error) and claim.acquire()
    if not claim.is_taken() or not session.strategy.regroup():  # with no claim, a rank has been killed
        return None
    if session.ranks.anywhere(devices.is_lost(session.ranks.device)):
        return None
    return next((rank for rank, failed in enumerate(session.ranks.gather(is_first)) if failed), None)


@contextmanager
def shards_saved(session: Session) -> Iterator[dict[str, Any]]:
    """The rest of the state, for a bundle. Every rank must enter it. It is empty if the shards make no sound whole."""
    progress, state = session.state.progress, {}
    with ExitStack() as stack:
        with best_effort("The state could not be read"):  # a user's state_dict may be the very failure
            state = {} if session.state.newly_non_finite_weights() else session.state_dict()
        # One rank may have failed just before an update that the others then made.
        are_apart = session.ranks.differ(lambda: (progress.step, *progress.unfinished))
        is_sound = not are_apart and not session.ranks.anywhere(not state)
        try:
            state = stack.enter_context(session.shards_written(state)) if is_sound else {}
        except Exception:
            logger.debug("The shards could not be saved", exc_info=True)
            state = {}
        yield state
