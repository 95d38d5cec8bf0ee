"""Silences other libraries for a while."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator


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
