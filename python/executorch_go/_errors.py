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
    """Any failure of this package. `code` is ExecuTorch's number for it."""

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


def type_name(value: object) -> str:
    return "None" if value is None else type(value).__name__
