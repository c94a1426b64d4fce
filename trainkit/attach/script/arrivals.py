"""Keeps the latest batches of the script's loaders, and finds them in its variables as they arrive."""

from collections import deque
from types import FrameType
from typing import Any

from trainkit.analysis.places import is_users
from trainkit.attach.script.calls import Calls, unobtrusive
from trainkit.attach.script.fetches import Fetch, Reading
from trainkit.attach.script.flow import Flow
from trainkit.attach.script.frames import name_of, script_frames, spot_of
from trainkit.attach.script.lines import Lines
from trainkit.attach.script.progress import Progress
from trainkit.attach.script.rounds import Arrival, Randomness
from trainkit.attach.script.templates import parts_by_id, template_for
from trainkit.data import batches

_FIRST_BATCHES = 3


class Arrivals:
    def __init__(self, calls: Calls, flow: Flow, lines: Lines, progress: Progress) -> None:
        self.calls, self.progress = calls, progress
        self.readings: list[Reading] = []
        self.fetches: deque[Fetch] = deque(maxlen=3)  # with copies of their data
        self.by_frame: dict[int, Arrival] = {}  # the latest in each, since the last pass
        self.randomness = Randomness()  # after the latest fetch or pass
        self._flow, self._lines = flow, lines
        self._live: deque[tuple[Fetch, Any]] = deque(maxlen=2)  # each with its parts, as they were handed out

    def on_pass(self) -> None:
        self.by_frame, self.randomness = {}, Randomness()

    @unobtrusive
    def on_reading(self, reading: Reading) -> None:
        reading.passes_before = len(self.progress.passes)
        self.readings.append(reading)
        if reading.passes_before:
            spots = [spot_of(frame, self._flow.is_derived) for frame in script_frames()]
            reading.name = name_of(reading.loader, spots) or ""

    @unobtrusive
    def on_fetch(self, fetch: Fetch | None) -> None:
        is_detailed = self.progress.wants_details
        if fetch is not None:
            reading, kept = fetch.reading, fetch._replace(data=batches.clone(fetch.data) if is_detailed else None)
            reading.passes_after = len(self.progress.passes)
            if is_detailed and reading.count <= _FIRST_BATCHES:
                reading.first_batches.append(kept.data)
            self.fetches.append(kept)
            self._live.append((kept, parts_by_id(fetch.data)))
        if is_detailed:
            self.randomness = Randomness()
            frames = [frame for frame in script_frames() if is_users(frame.f_code.co_filename)]
            self._lines.after_statement(frames, self._on_arrival)

    @unobtrusive
    def _on_arrival(self, frame: FrameType) -> None:
        spot = spot_of(frame, self._flow.is_derived)
        for fetch, parts in reversed(self._live):  # a wrapper that reads ahead hands out the one before the last
            found = {name: template_for(value, parts) for name, value in dict(frame.f_locals).items()}
            if templates := {name: template for name, template in found.items() if template}:
                self.by_frame[spot.frame] = Arrival(self._flow.tick, spot, Randomness(), fetch, templates)
                return
