"""The states of messages and the kinds of parked work. The command names them without loading the store."""

from enum import StrEnum


class State(StrEnum):
    READ = "read"
    SKIPPED = "skipped"  # not about eyes, or not production data
    HELD = "held"  # some or all of it could not be read; it waits for a fix and a replay
    DISMISSED = "dismissed"  # was held, and an admin gave up on it


class Work(StrEnum):
    MESSAGE = "message"
    EYE = "eye"
    DELIVERY = "delivery"
