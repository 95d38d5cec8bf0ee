"""Shows the stages of an export as a progress bar."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from tqdm import tqdm

from executorch_go import _progress

EXPORT_STAGES = BUILDING, RECORDING, WRITING = ("building the model", "recording a step", "writing and checking")


@contextlib.contextmanager
def stages(names: Sequence[str], *, shown: bool) -> Iterator[Callable[[str], None]]:
    """Gives a function to call as each stage begins."""
    ended = threading.Event()
    with tqdm(total=len(names), disable=not shown, bar_format="{bar:20} {elapsed} {desc}") as bar:

        def begin(name: str) -> None:
            bar.n = names.index(name)
            bar.set_description_str(name)

        def keep_the_clock_running() -> None:
            while not ended.wait(max(1, _progress.seconds_between_draws())):
                bar.refresh()

        clock = threading.Thread(target=keep_the_clock_running, daemon=True)
        clock.start()
        try:
            yield begin
        finally:
            ended.set()
            clock.join()
        bar.n = len(names)
        bar.set_description_str("done")
