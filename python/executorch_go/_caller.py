"""Finds the user's line, for a warning to point at."""

import itertools
import os
import sys
import traceback

_PACKAGE = os.path.dirname(__file__) + os.sep


def stacklevel_of_user() -> int:
    """Python 3.12's `skip_file_prefixes` does the same."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + len(list(itertools.takewhile(lambda file: file.startswith(_PACKAGE), files)))
