"""One progress bar for long work."""

import sys
import time
from typing import Any

from jaxprob.errors import require_choice

_PATIENCE = 2.0  # seconds of work before "auto" shows anything


class Progress:
    """A context in which `update` drives a bar. With "auto" it appears late, and only where someone is watching."""

    def __init__(self, setting: bool | str, unit: str, total: int | None = None) -> None:
        require_choice("progress", setting, ("auto", True, False))
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        delay = 0.0 if setting is True else _PATIENCE if setting == "auto" and watched else float("inf")
        self._shown_from, self._unit, self._total = time.monotonic() + delay, unit, total
        self._bar: Any = None

    def update(self, done: int, loss: float | None = None) -> None:
        if time.monotonic() < self._shown_from:
            return
        if self._bar is None:
            from tqdm import tqdm  # plain text: tqdm.auto would warn in a notebook without ipywidgets

            # With miniters=1 the bar keeps moving when a batch reaches its slow members.
            self._bar = tqdm(total=self._total, initial=done, unit=f" {self._unit}", leave=False, miniters=1)
        if loss is not None:
            self._bar.set_postfix_str(f"objective {loss:.8g}", refresh=False)
        self._bar.update(done - self._bar.n)

    def note(self, text: str) -> None:
        """Say how far a long step has come."""
        self.update(0 if self._bar is None else self._bar.n)
        if self._bar is not None:
            self._bar.set_description_str(text)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
