"""Imports the libraries of the extra `export`."""

import contextlib
from collections.abc import Iterator

from executorch_go import _quiet
from executorch_go._errors import Code, Error


@contextlib.contextmanager
def importing() -> Iterator[None]:
    try:
        with _quiet.without_logs():
            yield
    except ImportError as failure:
        raise Error(f"this needs `pip install 'executorch_go[export]'`: {failure}", Code.NOT_SUPPORTED) from failure
