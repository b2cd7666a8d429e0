"""Noticing Ctrl-C while the main thread is blocked in Gloo, where Python cannot run its signal handlers."""

import contextlib
import signal
import socket
import threading
import weakref


class Interrupts:
    """Python's C-level handler writes each signal's number to a socket, which the watchdog's thread reads."""

    def __init__(self) -> None:
        self.socket, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        for end in (self.socket, self._writer):
            weakref.finalize(self, end.close).atexit = False

    def listen(self) -> bool:
        """Returns whether `stop` must be called. An event loop that takes these bytes itself is left alone."""
        if threading.current_thread() is not threading.main_thread():
            return False
        if (other := signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)) != -1:
            with contextlib.suppress(OSError, ValueError):
                signal.set_wakeup_fd(other)
        return other in (-1, self._writer.fileno())

    def stop(self) -> None:
        signal.set_wakeup_fd(-1)

    def heard_ctrl_c(self) -> bool:
        """A program with a handler of its own means to go on."""
        numbers = self.socket.recv(256)
        return signal.SIGINT in numbers and signal.getsignal(signal.SIGINT) is signal.default_int_handler
