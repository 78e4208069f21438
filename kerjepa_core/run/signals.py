"""Deferring SIGTERM and SIGINT until the training loop has saved a checkpoint."""

import signal
import threading
from typing import NoReturn, Self

SIGNALS = (signal.SIGTERM, signal.SIGINT)


class DeferredSignals:
    """Records the first SIGTERM or SIGINT in ``received``. A second SIGINT acts immediately."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._handlers = {}
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            handlers = {number: signal.getsignal(number) for number in SIGNALS}
            self._handlers = {n: h for n, h in handlers.items() if h not in (None, signal.SIG_IGN)}

    def __enter__(self) -> Self:
        for number in self._handlers:
            signal.signal(number, self._record)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._restore_handlers()
        if self.received and error_type is None:
            self.deliver(self.received)

    def deliver(self, number: int) -> NoReturn:
        """Pass signal ``number`` to its original handler, and exit if that handler returns."""
        self._restore_handlers()
        signal.raise_signal(number)
        raise SystemExit(128 + number)

    def _record(self, number: int, frame: object) -> None:
        if self.received and number == signal.SIGINT:
            self.deliver(number)
        self.received = self.received or number

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
