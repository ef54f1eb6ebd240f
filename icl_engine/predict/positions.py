"""Where a part of a finished run's prompt lies among the prompt's tokens."""

from icl_engine.arguments import check_choice
from icl_engine.errors import ArgumentError, ModelError
from icl_engine.execution.remote.model import RemoteModel
from icl_engine.predict.predictor import Predictor
from icl_engine.runtime.engine import Engine
from icl_engine.tasks.parts import PARTS, Part
from icl_engine.tasks.prompts import join_turns
from icl_engine.tokenizer.tokenizer import Tokenizer


def positions_of(predictor: Predictor, text: str, part: Part, group: str | None) -> list[int]:
    """Return the positions of the tokens of `part` in the prompt that the predictor's condition writes for `text`."""
    check_choice("part", part, PARTS)
    chosen, tokenizer = predictor.chosen, _tokenizer_of(predictor)
    turns = chosen.turns(text, group)
    prompt = join_turns(chosen.condition.task, turns)
    return tokenizer.tokens_at(prompt, [list(turn.spans(part)) for turn in turns])


def _tokenizer_of(predictor: Predictor) -> Tokenizer:
    """Return the tokenizer of the run's model. An engine reads its weights only once it has to compute."""
    record = predictor.chosen.record
    if record.backend == RemoteModel.backend:
        raise ArgumentError(f"positions need the model's tokenizer, and {record.model} is a remote model")
    try:
        engine = predictor.model
    except ModelError as error:
        raise ModelError(
            f"positions need the run's own model, and {record.model} has changed or cannot be opened here"
        ) from error
    assert isinstance(engine, Engine)
    return engine.tokenizer
