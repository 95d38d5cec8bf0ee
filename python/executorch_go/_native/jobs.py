"""Waits for long work in Go, such as a save."""

from collections.abc import Callable
from typing import TypeAlias

import msgspec

from executorch_go._native import go
from executorch_go._native.runtime import Handle

# It is told the bytes that are done so far.
Progress: TypeAlias = Callable[[int], object]
_POLL_MILLISECONDS = 50


def finish(job: Handle, progress: Progress | None = None) -> msgspec.Raw:
    """Starts the job, and returns its result as JSON. Any exception, as that of Ctrl-C, cancels it."""
    try:
        # Returning to Python now and then lets it see Ctrl-C.
        while True:
            status = go.await_job(job, _POLL_MILLISECONDS)
            if progress:
                progress(status.bytes)
            if status.done:
                return status.result
    finally:
        job.release()
