"""Token sequences with the tokens to be predicted in them, and the gradient of their log-likelihood."""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from icl_engine.errors import ArgumentError, PromptError
from icl_engine.model.step import Indices, indices
from icl_engine.model.tape import Tape, saved_per_row
from icl_engine.runtime import memory
from icl_engine.runtime.decoder import not_finite
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.plain import gap_after
from icl_engine.runtime.prompt_tokens import naming_prompt
from icl_engine.runtime.stops import LINE_BREAK
from icl_engine.runtime.template import Chat
from icl_engine.runtime.tree import MaskedPrompt, PrefixTree, in_groups

Answers = Sequence[str | Sequence[str]]
Texts = Sequence[Chat | str]  # prompts whose text is known


@dataclass(frozen=True)
class Target:
    tokens: Indices
    predicted: Indices  # positions in `tokens`, none of them 0

    @property
    def prompt(self) -> MaskedPrompt:
        """What the model reads: nothing from the last predicted token on."""
        return MaskedPrompt(0, self.tokens[: self.predicted[-1]])


def accepted(answers: Answers | None, prompts: int) -> list[tuple[str, ...]]:
    """Each prompt's accepted answers, checked."""
    if not isinstance(answers, Sized) or isinstance(answers, str) or len(answers) != prompts:
        raise ArgumentError(f"answers must be a list with one entry for each of the {prompts} prompts")
    lists = [(each,) if isinstance(each, str) else each for each in answers]
    for index, each in enumerate(lists):
        if (
            not isinstance(each, Sequence)
            or not each
            or not all(isinstance(a, str) and a.strip() for a in each)
        ):
            raise ArgumentError(
                f"answer {index} must be a string that is not empty, or a list of such: {each!r}"
            )
    return [tuple(each) for each in lists]


def continuation_target(engine: Engine, prompt: Indices, continuation: Sequence[int], index: int) -> Target:
    length = len(prompt) + len(continuation)
    if length - 1 > engine.config.context:
        raise PromptError(
            f"prompt {index}: with its answer it has {length} tokens, "
            f"and the model's context is {engine.config.context}"
        )
    return Target(indices([*prompt, *continuation]), indices(np.arange(len(prompt), length)))


def answer_targets(
    engine: Engine, chats: Texts, answers: Answers | None, stop: str = LINE_BREAK
) -> list[Target]:
    """Each prompt with its first accepted answer to predict, and then the end of the turn, or in plain text `stop`."""
    targets = []
    for index, (prompt, given) in enumerate(
        zip(engine.tokenise(chats), accepted(answers, len(chats)), strict=True)
    ):
        with naming_prompt(index):
            tokens = answer_tokens(engine, chats[index], given[0], stop)
        targets.append(continuation_target(engine, prompt, tokens, index))
    return targets


def answer_tokens(engine: Engine, prompt: Chat | str, answer: str, stop: str) -> list[int]:
    if isinstance(prompt, str):
        space = "" if answer[0].isspace() else gap_after(prompt)
        return engine.tokenizer.encode_after(prompt, space + answer + stop)
    tokens = engine.tokenizer.encode_answer(prompt, answer) + engine.end_tokens[:1]
    return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in engine.end_tokens), None)]


def template_targets(engine: Engine, chats: Texts, final_only: bool) -> list[Target]:
    """Each prompt with its final special word to predict, or every token that the template adds."""
    targets = []
    for index, tokens in enumerate(engine.tokenise(chats)):
        with naming_prompt(index):
            predicted = [at for at in engine.tokenizer.template_tokens(chats[index], final_only) if at]
            if not predicted:
                raise PromptError(
                    "it has no final special word: no token follows its last user message or data"
                )
        targets.append(Target(tokens, indices(predicted)))
    return targets


def tape_rows(engine: Engine, longest: int, room: int | None = None) -> int:
    """That fit `room` bytes, by default half the working memory. At least a few prompts share a long prefix."""
    row_bytes = saved_per_row(engine.config) * engine.ops.dtype.itemsize
    return max(min((room or memory.working_bytes(engine.ops) // 2) // row_bytes, 4096), longest * 5 // 4)


def trees(
    engine: Engine, prompts: Sequence[MaskedPrompt], room: int | None = None
) -> Iterator[tuple[list[int], PrefixTree]]:
    """The prompts as prefix trees that each fit a tape."""
    rows = tape_rows(engine, max(len(prompt.tokens) for prompt in prompts), room)
    for members in in_groups(prompts, rows, len(prompts), is_long=engine.config.is_long):
        yield members, PrefixTree([prompts[i] for i in members], engine.config.is_long)


def loss_and_gradient(logits: Tensor, tokens: Indices) -> tuple[float, Tensor]:
    """The summed negative log-likelihood, and its gradient in the logits."""
    at = (torch.arange(len(tokens)), torch.from_numpy(tokens))
    log_shares = logits.log_softmax(-1)
    loss = -log_shares[at].sum()
    if not loss.isfinite():
        raise not_finite()
    gradient = log_shares.exp_()
    gradient[at] -= 1
    return float(loss), gradient


def gain_gradient(
    engine: Engine, targets: Sequence[Target], gains: Tensor | None = None
) -> tuple[float, Tensor]:
    """The targets' summed negative log-likelihood, and its gradient in the gains. Prefixes share both passes."""
    total, gradient = 0.0, torch.zeros(engine.config.layers, engine.config.neurons, device=engine.device)
    with engine.computing() as decoder:
        decoder.release()
        for members, tree in trees(
            engine, [target.prompt for target in targets], memory.tuning_bytes(engine.ops)
        ):
            tape = Tape(decoder.model, tree.step, None if gains is None else gains.to(engine.device))
            group = [targets[i] for i in members]
            rows = np.concatenate([tree.rows_of(i)[target.predicted - 1] for i, target in enumerate(group)])
            tokens = np.concatenate([target.tokens[target.predicted] for target in group])
            loss, grad_logits = loss_and_gradient(tape.logits(rows), tokens)
            total += loss
            for ffn in tape.backward(rows, grad_logits):
                gradient[ffn.layer] += ffn.gains
            del tape  # before the next is made
    return total, gradient.cpu()
