"""How often progress is drawn."""

import sys

_LIVE_SECONDS = 0.2
_LOGGED_SECONDS = 60


def seconds_between_draws() -> float:
    """A terminal or a notebook draws a bar over itself, where a log keeps every drawing."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
    return _LIVE_SECONDS if is_notebook or (sys.stderr is not None and sys.stderr.isatty()) else _LOGGED_SECONDS
