"""What can be wrong with a message, in the terms that its ACK will use."""

from enum import StrEnum

from gateway.record.findings import Unreadable
from gateway.record.messages import Problem


class Error(StrEnum):
    """HL7 table 0357."""

    SEGMENT_SEQUENCE_ERROR = "100"
    REQUIRED_FIELD_MISSING = "101"
    DATA_TYPE_ERROR = "102"
    TABLE_VALUE_NOT_FOUND = "103"
    VALUE_TOO_LONG = "104"
    UNSUPPORTED_MESSAGE_TYPE = "200"
    UNSUPPORTED_PROCESSING_ID = "202"
    UNSUPPORTED_VERSION_ID = "203"
    UNKNOWN_KEY_IDENTIFIER = "204"
    DUPLICATE_KEY_IDENTIFIER = "205"
    APPLICATION_INTERNAL_ERROR = "207"


class Fault(Unreadable):
    """An Unreadable that knows its place: `where` is segment^occurrence^field, as in ERR-2."""

    def __init__(self, where: str, cause: object, code: Error = Error.DATA_TYPE_ERROR) -> None:
        super().__init__(str(cause))
        self.where, self.code = where, code

    @property
    def problem(self) -> Problem:
        return Problem(self.where, str(self)[:500], self.code)


class ObxFault(Unreadable):
    """An Unreadable at one OBX of an order, counted from 0."""

    def __init__(self, index: int, field: int, cause: object, code: Error = Error.DATA_TYPE_ERROR) -> None:
        super().__init__(str(cause))
        self.index, self.field, self.code = index, field, code


class Skipped(Exception):
    """An order is none of Isopter's business. The message says why."""
