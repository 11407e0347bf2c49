"""Ctrl-C while the command imports torch: one line, and no traceback.

The package is imported before any code of the command runs, so this is the first thing that it
imports. It does nothing in any other program.
"""

import os
import signal
import sys
import threading


def _leave(*_: object) -> None:
    # An exception would have to unwind through torch's half-made C++ modules, which can abort.
    os.write(2, b"capsroute: interrupted\n")
    os._exit(130)


def _is_the_command() -> bool:
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv)] in ("capsroute", "-mcapsroute")
    return bool(sys.argv) and os.path.basename(sys.argv[0]) == "capsroute"


def end() -> None:
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


if (
    _is_the_command()
    and threading.current_thread() is threading.main_thread()
    and signal.getsignal(signal.SIGINT) is signal.default_int_handler
):
    signal.signal(signal.SIGINT, _leave)
