"""Shows in torch's profile when a call takes a slower or larger way than its plan meant."""

import torch

from executorch_go import _torch_private


def count(declined: str) -> None:
    """Adds an event, inside that of the current step. `declined` names what did not do its part."""
    if _torch_private.is_profiling():
        with torch.profiler.record_function(f"executorch_go::declined::{declined}"):
            pass
