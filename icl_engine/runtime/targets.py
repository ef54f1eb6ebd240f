"""The targets that prompts and their answers make, and the gradient of their log-likelihood by the gains."""

from collections.abc import Sequence, Sized

import torch
from torch import Tensor

from icl_engine.errors import ArgumentError, PromptError
from icl_engine.model.step import Indices, indices
from icl_engine.model.tape import Tape
from icl_engine.runtime import memory
from icl_engine.runtime.backward import Target, output_gradients, read_losses, trees
from icl_engine.runtime.decoder import Decoder
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.scheduling.tree import PrefixTree
from icl_engine.tokenizer.plain import gap_after
from icl_engine.tokenizer.prompt_tokens import naming_prompt
from icl_engine.tokenizer.stops import LINE_BREAK
from icl_engine.tokenizer.template import Chat

Answers = Sequence[str | Sequence[str]]
Texts = Sequence[Chat | str]  # prompts whose text is known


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
    return Target.after(prompt, continuation)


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


class GainGradients:
    """Computes the gradients of the gains for one job. They stay on the device, so the host never waits."""

    def __init__(self, engine: Engine, decoder: Decoder, in_16_bits: bool = False) -> None:
        decoder.release()
        self.in_16_bits = in_16_bits
        self.engine, self.model, self.room = engine, decoder.model, memory.tuning_bytes(engine.ops)

    def of(self, targets: Sequence[Target], gains: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the targets' summed negative log-likelihood, and its gradient with respect to the gains."""
        parts = (
            self._of_tree(tree, [targets[index] for index in members], gains)
            for members, tree in trees(self.engine.ops, [target.prompt for target in targets], self.room)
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
        last_first = [ffn.gains for ffn in tape.backward(rows, grad_read, in_16_bits=self.in_16_bits)]
        return loss.double(), torch.stack(last_first[::-1])


def gain_gradient(
    engine: Engine, targets: Sequence[Target], gains: Tensor | None = None
) -> tuple[float, Tensor]:
    """Return the loss and the gradient of `GainGradients.of`, on the CPU."""
    with engine.computing() as decoder:
        on_device = None if gains is None else gains.to(engine.device)
        loss, gradient = GainGradients(engine, decoder).of(targets, on_device)
        return read_losses(loss[None])[0], gradient.cpu()
