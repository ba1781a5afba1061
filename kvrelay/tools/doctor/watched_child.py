"""Reads a child's reports, and gives up on one that hangs, as a faulty driver can make it do."""

from __future__ import annotations

import threading

from kvrelay.launch.child import Child, Report


class WatchedChild:
    def __init__(self, child: Child, patience_seconds: float) -> None:
        self._child = child
        self._reports = child.reports()
        self._patience_seconds = patience_seconds

    def next_report(self) -> Report:
        """It has "exited", with the cause, if the child died or hung."""
        hung = threading.Event()

        def give_up() -> None:
            hung.set()
            self._child.kill()

        timer = threading.Timer(self._patience_seconds, give_up)
        timer.daemon = True
        timer.start()
        try:
            report = next(self._reports)
        finally:
            timer.cancel()
        if "exited" in report and hung.is_set():
            return {"exited": f"it gave no answer in {self._patience_seconds:g} s"}
        return report

    def close(self) -> None:
        self._child.kill()
        self._child.stop()
