"""The page's terms, each in a line, for a reader who has not read the papers.

These are the terms that a section may need. `sections.filled` keeps those that it does show.
"""

from collections.abc import Iterable, Sequence

from icl_engine.choices import ReadingName
from icl_engine.methods.catalog import METHODS
from icl_engine.results.row import Row
from icl_engine.results.run import RunResults
from icl_engine.results.study import StudyResults
from icl_engine.scoring.scorers import SCORERS, LabelScorer, SpanScorer

Terms = Sequence[tuple[str, str]]

_METRICS = {
    "accuracy": ("Accuracy", "The share of test examples answered rightly."),
    "f1": (
        "F1",
        "Balances the share of the true spans that were found with the share of those given that are true.",
    ),
    "rouge-l": ("ROUGE-L", "How much of its word order a response shares with the reference text."),
    "bleu-2": ("BLEU-2", "How many of the responses' words and word pairs are in the reference texts."),
}
_CONDITIONS = {
    "zero-shot": "The model sees the instruction and the input, and no solved examples.",
    "di": "A detailed instruction, which lists the labels.",
    "icl": "In-context learning: the prompt holds solved examples, called demonstrations or shots.",
    "wrong-labels": "Each demonstration is given a wrong label on purpose.",
    "random-labels": "Each demonstration is given a label at random, which may happen to be its own.",
    "random": "Demonstrations drawn at random from the training rows.",
    "retrieval": "The training rows most like the input serve as its demonstrations.",
    "retrieval-reused": "An approximation of retrieval: each training row is encoded once, and reused in every prompt.",
    "clustered": "The training rows are cut into blocks of similar ones, and the block most like the input is shown.",
    "selected": "One set of demonstrations for all inputs: the best of many random sets on training rows.",
    "balanced": "Demonstrations drawn at random, with each label as often as the others.",
    "bm25": "The training rows that share the most telling words with the input serve as its demonstrations.",
    "diverse": "Demonstrations that are like the input, and unlike each other.",
    "mask": "A multiplier on each neuron of the model's feed-forward layers.",
    "flipped": "Each class is called by another's label, in the demonstrations and in the right answers.",
    "homo": "Demonstrations only from the input's true class.",
    "hetero": "Demonstrations only from the other classes.",
    **{
        style: f"The demonstrations' answers are rewritten in {style} style."
        for style in ("active", "passive", "formal")
    },
}
_BASELINES = {
    "retrieval": _CONDITIONS["retrieval"],
    "embeddings": "No language model: a logistic regression on sentence embeddings of the training rows.",
    "combined": "What the amplified row and embeddings say together, weighed on held-out training rows.",
    "majority": "Always giving the commonest answer of the test examples.",
}
_INTERVENTIONS = {
    "mask": {
        "amplified": "The zero-shot prompt, with a mask: a multiplier on each neuron of the feed-forward layers.",
        "random": "The same multipliers, on neurons drawn at random. A mask that found something must beat such draws.",
    },
    "vector": {
        "amplified": "The zero-shot prompt, with a vector from the demonstrations patched into the model's state.",
        "random": "A vector as long, in a random direction. One that found something must beat such draws.",
    },
}
_READINGS: dict[ReadingName, str] = {
    "free": "The model writes its answer. A row that names no reading is read in this way.",
    "ranked": "The answer is the label that is likeliest to be the whole response.",
    "calibrated": "The likeliest label, once the model's bias on training inputs is taken out.",
    "contextual": "The likeliest label, once the model's bias on content-free inputs such as N/A is taken out.",
    "channel": "Every example is written label first. The answer is the label after which the input is likeliest.",
}
_PLACEMENTS = {
    "turns": "each is a message of the user's and a reply",
    "system": "they follow the instruction in the system message",
    "system-cues": "they stand in the system message, between an opening and a closing sentence",
    "user": "one message of the user's holds everything",
    "plain": "the prompt is one text, with no chat template",
}
_VOTE = [
    (
        "Vote",
        "The accuracy of answering with the commonest label among an input's retrieved demonstrations, with no model.",
    ),
    ("Lead", "The model's accuracy minus the vote's. Near 0, the model does no better than copying would."),
]
_SPREAD = [
    ("Orders", "The same demonstrations in other orders, under the seed where that matters most."),
    ("Seeds", "Other draws of whatever is random, each averaged over its orders."),
    (
        "Templates",
        "The same condition in each wording. The intervals cover the seeds and orders, but not this.",
    ),
]
_INTERVAL = (
    "95% interval",
    "The range that the true figure is likely to lie in. A gain whose interval includes 0 may be chance.",
)
_SETS = [
    (
        "Micro-F1",
        "Balances the share of the true labels that were given with the share of those given that are true.",
    ),
    ("Macro-F1", "The F1 of each label, averaged, so that a rare label counts as much as a common one."),
]
_FEW_SHOT = ("few-shot", "The prompt also holds solved examples, called demonstrations or shots.")
_ENDINGS = [
    ("Cut", "The token limit ended the response. It is scored as it stands."),
    ("Unfinished thinking", "The response ended while the model was still thinking, and counts as wrong."),
]
_VERDICT = (
    "Verdict",
    "Higher or lower if the interval of the difference excludes 0, and otherwise not clear.",
)
_OF_A_RUN = [
    ("n", "The number of test examples that were scored."),
    ("Missing", "Test examples for which a response never came. They are left out of the score."),
    ("Backend", "The code or the server that computed the model."),
    ("Seeds", "Each seed is another draw of whatever is random, such as the demonstrations."),
    ("Labels used", "How many training examples' answers the condition was given."),
    ("Screening", "The search ran in 8-bit integers, and computed its close outcomes again exactly."),
    ("Loss bound", "The most by which a cell that the race dropped may beat the winner."),
]
_GRID = [
    ("p, alpha", "The mask multiplies the top share p of neurons by alpha. Each pair is a cell of the grid."),
    ("Dropped", "The search gave up on the cell once it could not win or, in a race, was unlikely to."),
]
_STRONGEST = (
    "Strongest baseline",
    "The highest score without the method, each prompt in the reading that was best on training rows.",
)
_FACTORS: dict[tuple[str, ...], list[tuple[str, str]]] = {  # by a scorer's categories
    LabelScorer.categories: [
        ("Label space", "Right answers won by giving one of the task's labels, where before there was none."),
        ("Format", "Right answers won by writing the label in the expected form."),
        (
            "Discrimination",
            "Right answers won by choosing better among the labels. The three add up to the gain.",
        ),
    ],
    SpanScorer.categories: [
        ("Label space", "Fewer spans with a label that is not the task's."),
        ("Format", "Fewer responses that cannot be read at all."),
        ("Discrimination", "Fewer wrong spans and wrong labels. The three do not add up to the gain in F1."),
        ("Right pairs", "More right span-label pairs, which no one factor can be credited with."),
    ],
}
_CATEGORIES: dict[tuple[str, ...], list[tuple[str, str]]] = {
    LabelScorer.categories: [
        (
            "ISIF",
            "In space, in format: one of the task's labels, in the expected form. Only these can be right.",
        ),
        ("ISOOF", "In space, out of format: means a label, but says it another way."),
        ("OOS", "Out of space: none of the task's labels."),
        (
            "R2R, W2W, W2R, R2W",
            "Right or wrong before, to right or wrong after, as shares of the examples that are ISIF both times.",
        ),
        ("Both ISIF", "How many examples those are."),
    ],
    SpanScorer.categories: [
        ("ISIF", "In space, in format: readable spans, all with labels of the task."),
        ("IFOOS", "In format, out of space: readable, but with a label that is not the task's."),
        ("OOF", "Out of format: no span can be read from the response."),
    ],
}


def explanations(data: RunResults) -> dict[str, Terms]:
    """Return the terms of each section of this run's page."""
    categories, baseline, readings = data.task.scorer.categories, data.measured_from, _readings(data.rows)
    method = [(data.method, METHODS[data.method].about)] if data.method in METHODS else []
    gap = f"The {data.subject}'s gain as a share of few-shot's: at 100% it matches the demonstrations."
    new = [("New ISIF", f"ISIF now, and not under {baseline}.")]
    forms = _CATEGORIES[categories] + new if categories else []
    return {
        "accuracy": [
            *_conditions(data),
            *readings,
            _metric(data),
            ("Gain", f"The change from {baseline} on the same examples, in percentage points."),
            _INTERVAL,
            *_SETS,
            *([_STRONGEST, ("Gap closed", gap), *method, _GRID[0]] if data.is_amplify else []),
            *_placement([data.placement, *(row.placement for row in data.rows)]),
            *_OF_A_RUN,
        ],
        "readings": readings,
        "vote": _VOTE,
        "spread": _SPREAD,
        "factors": _FACTORS.get(categories, []),
        "flow": [*forms, ("Contains", "The answer is somewhere in the response, as whole words."), *_ENDINGS],
        "mask": _GRID,
        "vector": [("Effect", "It is measured on prompts whose demonstrations have their answers shuffled.")],
        "examples": _CATEGORIES.get(categories, [])[:3],
    }


def comparison_explanations(runs: Sequence[RunResults]) -> dict[str, Terms]:
    """Return the terms of the sections that set several runs side by side."""
    paired = "The two runs are compared example by example, and the one that is ahead comes first."
    return {
        "scores": [
            *(term for data in runs for term in _conditions(data)),
            *_readings([row for data in runs for row in data.rows]),
            *((x.method, METHODS[x.method].about) for x in runs if x.method in METHODS),
            *_placement(data.placement for data in runs),
            _INTERVAL,
        ],
        "differences": [("Paired", paired), _VERDICT, ("n", "The number of examples that both answered.")],
    }


def study_explanations(data: StudyResults) -> dict[str, Terms]:
    """Return the terms of each section of a study's page."""
    masks = [row for row in data.main_rows if row.experiment == "amplify"]
    conditions = list(_named_in(row for row in data.main_rows if row.experiment == "decompose"))
    if masks:
        conditions += [
            ("zero-shot", _CONDITIONS["zero-shot"]),
            _FEW_SHOT,
            ("k", "The number of demonstrations in a few-shot prompt."),
            *((row.method, METHODS[row.method].about) for row in masks if row.method in METHODS),
            ("control", "The method's mask on neurons drawn at random, or its vector in a random direction."),
            *((row.row, _BASELINES[row.row]) for row in masks if row.row in _BASELINES),
            _STRONGEST,
            _VERDICT,
            ("Total Diff", "The gains over zero-shot, summed over the tasks."),
            (
                "Gap closed",
                "A method's gain as a share of few-shot's: at 100% it matches the demonstrations.",
            ),
        ]
    measures = [*(_METRICS[row.metric] for row in data.main_rows), *_SETS, *_VOTE]
    kinds = {SCORERS[row.kind].categories: row.kind for row in data.rows if SCORERS[row.kind].categories}
    for categories, kind in kinds.items():
        of = f" ({kind})" if len(kinds) > 1 else ""
        measures += [(name + of, text) for name, text in _FACTORS[categories] + _CATEGORIES[categories]]
    measures.append(("New ISIF", "ISIF now, and not under the baseline."))
    mean = ("Mean", "Each task counts alike, however many examples it has.")
    return {
        "means": [*conditions, *_readings(data.rows), mean, _INTERVAL, *measures],
        "tasks": [*measures, *_ENDINGS],
        "notes": [("mask", _CONDITIONS["mask"]), *_placement(run.placement for run in data.runs)],
    }


def _metric(data: RunResults) -> tuple[str, str]:
    name, meaning = _METRICS[data.task.metric]
    if data.task.scorer.answers_are_sets:
        meaning += (
            " An answer is a set of labels, and is right only if it has all the true labels and no other."
        )
    elif data.is_amplify and data.task.metric == "accuracy":
        meaning += " A written response is right only if the whole of it is the answer."
    return name, meaning


def _readings(rows: Iterable[Row]) -> Terms:
    """Explain the readings that the rows have. The free reading needs no name where it is the only one."""
    found = {row.reading for row in rows}
    return [] if found == {"free"} else [term for term in _READINGS.items() if term[0] in found]


def _placement(used: Iterable[str | None]) -> Terms:
    """Explain the placements that were used. Each item names one, or several with commas."""
    names = {name for each in used if each for name in each.split(", ")}
    each = "".join(f" With {name}, {text}." for name, text in _PLACEMENTS.items() if name in names)
    return [("Placement", f"Where the demonstrations stand in the prompt.{each}")]


def _conditions(data: RunResults) -> Terms:
    if data.is_amplify:
        return [
            ("zero-shot", _CONDITIONS["zero-shot"]),
            _FEW_SHOT,
            *_INTERVENTIONS[data.subject].items(),
            *(
                (row.condition, _BASELINES[row.condition])
                for row in data.main_rows
                if row.condition in _BASELINES
            ),
        ]
    return _named_in(data.model_rows)


def _named_in(rows: Iterable[Row]) -> Terms:
    words = set()
    for row in rows:
        words |= {
            *str(row.setting).split("+"),
            row.demos,
            *str(row.demos).split("-"),
            row.style,
            row.label_words,
            row.mask and "mask",
        }
    return [(term, text) for term, text in _CONDITIONS.items() if term in words]
