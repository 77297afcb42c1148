"""The random streams that whyrl draws from."""

import enum


class Stream(enum.IntEnum):
    """Independent random streams. Draws that select a hypothesis never also test it."""

    AGENT = 1
    SEARCH = 2
    CEILING = 3
    SCORE = 4
    CANDIDATES = 5
    SELECTION = 6
    CONFIRMATION = 7
    RESTART = 8
    PROBABILITY = 9
    ONSET = 10
    SENSITIVITY = 11
    HAZARD = 12
    JITTER = 13
