"""The status line, with the speed and the time left."""

import html
import time

from nbtrain._control.view import Readout


class Pace:
    """Follows one call."""

    def __init__(self, readout: Readout) -> None:
        self._first = readout.step
        self._mark = (time.monotonic(), readout.step)
        self.speed: float | None = None

    def update(self, readout: Readout) -> None:
        now, (then, step) = time.monotonic(), self._mark
        self._first = min(self._first, readout.step)
        if readout.state not in ("running", "rewinding") or readout.step < step:
            self._mark = (now, readout.step)
        elif readout.step > step and now - then > 0.1:
            speed = (readout.step - step) / (now - then)
            self.speed, self._mark = (
                speed if self.speed is None else 0.7 * self.speed + 0.3 * speed,
                (now, readout.step),
            )

    def done(self, readout: Readout) -> float | None:
        """The share of the call that is done, if it has a known end."""
        return (
            None
            if readout.last_step is None
            else (readout.step - self._first) / max(1, readout.last_step - self._first)
        )


def status_line(readout: Readout, pace: Pace, note: str) -> str:
    """HTML."""
    of_steps = f" of {readout.last_step:,}" if readout.last_step is not None else ""
    parts = [f"epoch {readout.epoch}", f"step {readout.step:,}{of_steps}"]
    if readout.state in ("running", "rewinding") and pace.speed:
        parts.append(f"{pace.speed:,.0f} steps/s" if pace.speed >= 10 else f"{pace.speed:.2g} steps/s")
        if readout.last_step is not None:
            parts.append(f"{_duration((readout.last_step - readout.step) / pace.speed)} left")
    if readout.best is not None:
        parts.append(f"best {readout.target} {readout.best:.4g}")
    if readout.saved:
        parts.append(f"saved {readout.saved}")
    if readout.non_finite:
        note = "A value was not finite, so the step was not made. Rewind and lower the rate, or skip the batch."
    line = " · ".join([f"<b>{readout.state.capitalize()}</b>", *map(html.escape, parts)])
    return f"{line}<br>{html.escape(note)}" if note else line


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
