"""Progress on standard error: a bar in terminals and notebooks, and a plain line now and then in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LOG_EVERY_SECONDS = 10


class Progress:
    def __init__(self, label: str, bar: Any, *, shown: bool) -> None:
        self.label, self.bar, self.shown = label, bar, shown
        self.started = self.logged = time.monotonic()

    def update(self, share: float, status: str) -> None:
        now = time.monotonic()
        if self.bar is not None:
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update(max(0.0, min(share, 1.0) - self.bar.n))
        elif self.shown and now - self.logged >= _LOG_EVERY_SECONDS:
            self.logged = now
            print(
                f"{self.label}: {min(share, 1):.0%} after {now - self.started:.0f} s, {status}",
                file=sys.stderr,
                flush=True,
            )


@contextmanager
def open_progress(label: str, *, shown: bool) -> Iterator[Progress]:
    if not shown or not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield Progress(label, None, shown=shown)
        return
    from tqdm import tqdm

    # The text bar works in every notebook; the widget needs ipywidgets.
    with tqdm(
        total=1.0,
        desc=label,
        leave=False,
        miniters=0,
        bar_format="{desc} {percentage:3.0f}% {bar:20} {elapsed}{postfix}",
    ) as bar:
        yield Progress(label, bar, shown=True)
