"""Lets tools list stored dead letters, and run a replay under their own control."""

from npipeline._dead_letters.memory_letters import MemoryLetters
from npipeline._dead_letters.replay import Replay, ReplayOptions, prepare_replay
from npipeline._dead_letters.rewrite import SOURCE_ID as REPLAY_SOURCE_ID
from npipeline._dead_letters.rewrite import without_helpers
from npipeline._dead_letters.selection import SOURCE_LETTERS
from npipeline._dead_letters.sinks import check_storable
from npipeline._dead_letters.stores import Letters, StoredLetter, stored_letters

__all__ = [
    "REPLAY_SOURCE_ID",
    "SOURCE_LETTERS",
    "Letters",
    "MemoryLetters",
    "Replay",
    "ReplayOptions",
    "StoredLetter",
    "check_storable",
    "prepare_replay",
    "stored_letters",
    "without_helpers",
]
