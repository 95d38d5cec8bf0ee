"""The package's exceptions."""

import enum


class Code(enum.IntEnum):
    """ExecuTorch's error numbers."""

    INTERNAL = 0x01
    INVALID_STATE = 0x02
    NOT_SUPPORTED = 0x10
    INVALID_ARGUMENT = 0x12
    OPERATOR_MISSING = 0x14
    NOT_FOUND = 0x20
    MEMORY_ALLOCATION_FAILED = 0x21
    ACCESS_FAILED = 0x22
    INVALID_PROGRAM = 0x23
    INVALID_EXTERNAL_DATA = 0x24


class Error(RuntimeError):
    """The `RuntimeError` that this package raises when something fails.

    Some errors are also a `TypeError`, `ValueError`, `KeyError`, `IndexError` or `AttributeError`, so that code which
    was written for ExecuTorch catches them as before.

    Args:
        message: What went wrong.
        code: ExecuTorch's number for this kind of failure.

    Attributes:
        code (int): ExecuTorch's number for this kind of failure. The usual ones are 0x01 (internal), 0x02 (invalid
            state), 0x10 (not supported), 0x12 (invalid argument), 0x14 (missing operator), 0x20 (not found), 0x21 (out
            of memory), 0x22 (cannot access a file), 0x23 (invalid program) and 0x24 (invalid data file).
    """

    __module__ = "executorch_go"

    def __init__(self, message: str, code: int = Code.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = int(code)

    def __str__(self) -> str:
        # KeyError would show the message's repr.
        return str(self.args[0])


class BadAttributeError(Error, AttributeError):
    pass


class BadIndexError(Error, IndexError):
    pass


class BadKeyError(Error, KeyError):
    pass


class BadTypeError(Error, TypeError):
    pass


class BadValueError(Error, ValueError):
    pass


def out_of_memory(where: str, detail: str) -> Error:
    """accelerate tries a smaller batch after a `RuntimeError` whose only argument holds " out of memory."."""
    return Error(f"{where} is out of memory. {detail}", Code.MEMORY_ALLOCATION_FAILED)


def type_name(value: object) -> str:
    return "None" if value is None else type(value).__name__
