"""Imports the libraries of an extra."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from executorch_go import _quiet
from executorch_go._errors import Code, Error

Name = Literal["export", "ship", "train"]


@contextlib.contextmanager
def importing(name: Name = "export") -> Iterator[None]:
    try:
        with _quiet.without_logs():
            yield
    except ImportError as failure:
        raise Error(f"this needs `pip install 'executorch_go[{name}]'`: {failure}", Code.NOT_SUPPORTED) from failure
