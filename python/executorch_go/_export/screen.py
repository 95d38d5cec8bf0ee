"""What the user sees of an export: its stages, and none of the exporter's own output."""

import contextlib
import io
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence

from tqdm import tqdm

from executorch_go import _progress

EXPORT_STAGES = BUILDING, TRYING, FORWARD, BACKWARD, LOWERING, EMITTING, WRITING = (
    "building the model",
    "trying one layer",
    "tracing the forward pass",
    "tracing the backward pass",
    "lowering to ExecuTorch's operators",
    "planning memory",
    "writing and checking",
)


@contextlib.contextmanager
def without_logs() -> Iterator[None]:
    root = logging.getLogger()
    level = root.manager.disable
    # ExecuTorch logs to the root, which would give that a lasting handler if it has none.
    placeholder = logging.NullHandler()
    try:
        root.addHandler(placeholder)
        logging.disable(logging.CRITICAL)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
        root.removeHandler(placeholder)


@contextlib.contextmanager
def without_prints() -> Iterator[None]:
    """Not for imports: a library may keep the stream that it finds."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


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
