"""Finds the user's line, for a warning to point at."""

import contextlib
import itertools
import os
import sys
import traceback

_NOT_THE_USERS = (os.path.dirname(__file__) + os.sep, contextlib.__file__)


def stacklevel_of_user() -> int:
    """Python 3.12's `skip_file_prefixes` does the same."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + len(list(itertools.takewhile(lambda file: file.startswith(_NOT_THE_USERS), files)))
