from trainkit import validation
from trainkit.findings import *


class Guard:
    def __init__(self, session):
        self.session = session

    def __enter__(self):
        return self

    def __exit__(self, t, e, tb):
        if isinstance(e, Exception) and not isinstance(e, (SettingsError, TrainingFailure)):
            raise TrainingFailure(
                [self.session.journal.record(Finding("exception", "error", "failure", str(e)))]
            ) from e

    def loading(self): ...
    def saving(self): ...
    def computing(self, w):
        self.w = w

    def updated(self, row):
        self.display.update(row)

    def evaluate(self, batch):
        return validation.evaluate(self.session.step, batch)

    def bad_step(self, shares):
        for b in self.w.batches:
            if b.error:
                raise b.error
        self.session.step.overflowed(shares[0][0].sums["loss"], shares[0][0].grad_norm)
        self.session.step.lower_scale()
