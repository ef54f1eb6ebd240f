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
from icl_engine.runtime.decoder import Decoder, not_finite
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.scheduling.cutting import in_groups
from icl_engine.runtime.scheduling.tree import MaskedPrompt, PrefixTree
from icl_engine.tokenizer.plain import gap_after
from icl_engine.tokenizer.prompt_tokens import naming_prompt
from icl_engine.tokenizer.stops import LINE_BREAK
from icl_engine.tokenizer.template import Chat

Answers = Sequence[str | Sequence[str]]
Texts = Sequence[Chat | str]  # prompts whose text is known


@dataclass(frozen=True)
class Target:
    tokens: Indices
    predicted: Indices  # positions in `tokens`, none of them 0

    @property
    def prompt(self) -> MaskedPrompt:
        """The tokens that the model reads, which are those before the last predicted one."""
        return MaskedPrompt(0, self.tokens[: self.predicted[-1]])


def accepted(answers: Answers | None, prompts: int) -> list[tuple[str, ...]]:
    """Check `answers`, and return each prompt's accepted answers as a tuple."""
    if not isinstance(answers, Sized) or isinstance(answers, str) or len(answers) != prompts:
        raise ArgumentError(f"answers must be a list with one entry for each of the {prompts} prompts")
    lists = [(each,) if isinstance(each, str) else each for each in answers]
    for index, each in enumerate(lists):
        if not (isinstance(each, Sequence) and each and all(isinstance(a, str) and a.strip() for a in each)):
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
    """Return targets that predict each prompt's first answer, then the end of the turn or in plain text `stop`."""
    prompts, right_answers, targets = engine.tokenise(chats), accepted(answers, len(chats)), []
    for index, prompt in enumerate(prompts):
        with naming_prompt(index):
            tokens = answer_tokens(engine, chats[index], right_answers[index][0], stop)
        targets.append(continuation_target(engine, prompt, tokens, index))
    return targets


def answer_tokens(engine: Engine, prompt: Chat | str, answer: str, stop: str) -> list[int]:
    if isinstance(prompt, str):
        space = "" if answer[0].isspace() else gap_after(prompt)
        return engine.tokenizer.encode_after(prompt, space + answer + stop)
    tokens = engine.tokenizer.encode_answer(prompt, answer) + engine.end_tokens[:1]
    return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in engine.end_tokens), None)]


def template_targets(engine: Engine, chats: Texts, final_only: bool) -> list[Target]:
    """Return targets that predict each prompt's final special word, or every token that the template adds."""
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


def trees(
    engine: Engine, prompts: Sequence[MaskedPrompt], room: int | None = None
) -> Iterator[tuple[list[int], PrefixTree]]:
    """Yield the prompts as prefix trees, with the indices of each tree's prompts.

    A tree's tape fits `room` bytes, by default half the working memory.
    """
    row_bytes = saved_per_row(engine.config) * engine.ops.dtype.itemsize
    fitting = min((room or memory.working_bytes(engine.ops) // 2) // row_bytes, 4096)
    # At least a few prompts must be able to share a long prefix.
    rows = max(fitting, max(len(prompt.tokens) for prompt in prompts) * 5 // 4)
    for members in in_groups(prompts, rows, len(prompts), is_long=engine.config.is_long):
        yield members, PrefixTree([prompts[i] for i in members], engine.config.is_long)


def _loss_and_gradient(logits: Tensor, tokens: Indices) -> tuple[Tensor, Tensor]:
    at = torch.from_numpy(tokens).long()[:, None].to(logits.device, non_blocking=True)
    log_shares = logits.log_softmax(-1)
    loss = -log_shares.gather(1, at).sum()
    gradient = log_shares.exp_()
    return loss, gradient.scatter_(1, at, gradient.gather(1, at) - 1)


def read_losses(losses: Tensor) -> list[float]:
    """Wait for the device, and return the losses if they are all finite."""
    read = losses.tolist()
    if not np.isfinite(read).all():
        raise not_finite()
    return read


def output_gradients(
    tape: Tape, tree: PrefixTree, targets: Sequence[Target]
) -> tuple[Indices, Tensor, Tensor]:
    """Return the rows that predict the targets, the summed negative log-likelihood, and its gradient there."""
    rows = np.concatenate([tree.rows_of(i)[target.predicted - 1] for i, target in enumerate(targets)])
    tokens = np.concatenate([target.tokens[target.predicted] for target in targets])
    size, losses, gradients = memory.logit_rows(tape.model.ops), [], []
    for some in (slice(first, first + size) for first in range(0, len(rows), size)):
        loss, grad_logits = _loss_and_gradient(tape.logits(rows[some]), tokens[some])
        losses.append(loss)
        gradients.append(tape.logits_backward(rows[some], grad_logits))
    return rows, torch.stack(losses).sum(), torch.cat(gradients)


class GainGradients:
    """Computes the gradients of the gains for one job. They stay on the device, so the host never waits."""

    def __init__(self, engine: Engine, decoder: Decoder) -> None:
        decoder.release()
        self.engine, self.model, self.room = engine, decoder.model, memory.tuning_bytes(engine.ops)

    def of(self, targets: Sequence[Target], gains: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the targets' summed negative log-likelihood, and its gradient with respect to the gains."""
        parts = (
            self._of_tree(tree, [targets[index] for index in members], gains)
            for members, tree in trees(self.engine, [target.prompt for target in targets], self.room)
        )
        total, gradient = next(parts)
        for loss, added in parts:
            total, gradient = total + loss, gradient + added
        return total, gradient

    def _of_tree(
        self, tree: PrefixTree, targets: list[Target], gains: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        tape = Tape(self.model, tree.step, gains)
        rows, loss, grad_read = output_gradients(tape, tree, targets)
        last_first = [ffn.gains for ffn in tape.backward(rows, grad_read)]
        return loss.double(), torch.stack(last_first[::-1])


def gain_gradient(
    engine: Engine, targets: Sequence[Target], gains: Tensor | None = None
) -> tuple[float, Tensor]:
    """Return the loss and the gradient of `GainGradients.of`, on the CPU."""
    with engine.computing() as decoder:
        on_device = None if gains is None else gains.to(engine.device)
        loss, gradient = GainGradients(engine, decoder).of(targets, on_device)
        return read_losses(loss[None])[0], gradient.cpu()
