"""The words that options take. They stand apart from the code that acts on them, so that `--help` is instant."""

from typing import Literal, get_args

SEARCHES = ("exact", "full", "race")
STATISTICS = ("variance", "abs-sum")
WEIGHTS = ("gate", "up")
SETTINGS = ("zero-shot", "di", "icl", "di+icl", "wrong-labels")
DEMOS = ("random", "retrieval", "homo-random", "homo-retrieval", "hetero-random", "hetero-retrieval")
PLACEMENTS = ("turns", "system", "system-cues", "user", "plain")
ORIGINAL = "original"
STYLES = {"active": "in the active voice", "passive": "in the passive voice", "formal": "in formal language"}
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

ReadingName = Literal["free", "ranked", "calibrated"]
READINGS: tuple[ReadingName, ...] = get_args(ReadingName)
MANY_LABELS = 17  # from which a task is treated as having many
