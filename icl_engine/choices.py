"""The words that options take. They stand apart from the code that acts on them, so that `--help` is instant."""

from typing import Literal, get_args

BACKENDS = ("auto", "cpu-native", "cuda", "torch", "reference")
SEARCHES = ("exact", "full", "race")
STATISTICS = ("variance", "abs-sum")
WEIGHTS = ("gate", "up")
RELABELLINGS = ("wrong-labels", "random-labels")  # the settings that change the demonstrations' labels
SETTINGS = ("zero-shot", "di", "icl", "di+icl", *RELABELLINGS)
GOLD_LABEL_DEMOS = ("homo-random", "homo-retrieval", "hetero-random", "hetero-retrieval")
REUSED, CLUSTERED, SELECTED = "retrieval-reused", "clustered", "selected"
DEMOS = ("random", "balanced", SELECTED, "retrieval", REUSED, CLUSTERED, "bm25", "diverse", *GOLD_LABEL_DEMOS)
PLACEMENTS = ("turns", "system", "system-cues", "user", "plain")
ORIGINAL = "original"
STYLES = {"active": "in the active voice", "passive": "in the passive voice", "formal": "in formal language"}
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

ReadingName = Literal["free", "ranked", "calibrated", "contextual", "channel"]
READINGS: tuple[ReadingName, ...] = get_args(ReadingName)
AMPLIFY_READINGS = READINGS[:3]  # the other two are controls for demonstrations, in `decompose`
MANY_LABELS = 17  # a task with at least this many labels is treated as having many
