"""A progress bar for whatever is being counted."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

from ..data.parts import Progress
from ..errors import printable


@contextlib.contextmanager
def bar(console: Console) -> Iterator[Progress]:
    """Gives a function of (what, done, total). A total of 0 is unknown."""
    title = TextColumn("{task.description}", markup=False)
    columns = (title, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    with contextlib.ExitStack() as stack:
        bars = Bars(*columns, console=console, transient=True, refresh_per_second=4)
        tasks: dict[str, TaskID] = {}

        def show(what: str, done: int, total: int) -> None:
            if what not in tasks:
                if not tasks and console.is_terminal:
                    stack.enter_context(bars)
                tasks[what] = bars.add_task(printable(what), completed=done, total=total or None)
            bars.update(tasks[what], completed=done)

        yield show
