"""Rendering chats, and finding which part of the result the template wrote."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from icl_engine.errors import PromptError
from icl_engine.tokenizer.template_options import TemplateOptions, call_arguments

Chat = Sequence[Mapping[str, str]]
_PLACEHOLDER = re.compile("\ufdd1(\\d+)\ufdd1")  # a noncharacter, which Unicode keeps for internal use
_QUESTION = [{"role": "user", "content": "\ufdd10\ufdd1"}]
_EXCHANGE = [*_QUESTION, {"role": "assistant", "content": "\ufdd11\ufdd1"}]


class ChatTemplate:
    def __init__(self, tokenizer: Any, model: str, options: TemplateOptions) -> None:
        if not tokenizer.chat_template:
            raise PromptError(
                f"{model} has no chat template: give it plain text, or use its instruct version"
            )
        self.tokenizer, self.arguments = tokenizer, call_arguments(options, tokenizer)

    def _apply(self, chat: Chat, reply: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(chat), tokenize=False, add_generation_prompt=reply, **self.arguments
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise PromptError(f"the model's chat template refuses these messages: {error}") from error

    @cached_property
    def _takes_system(self) -> bool:
        """Whether the template renders a system message. Some refuse one, and some drop it silently."""
        chat = [{"role": "system", "content": "\ufdd1"}, {"role": "user", "content": "text"}]
        try:
            return "\ufdd1" in self._apply(chat, True)
        except PromptError:
            return False

    def render(self, chat: Chat, reply: bool = True) -> str:
        """Render a chat. With `reply`, the text ends where the assistant's next turn begins."""
        if not self._takes_system and any(message["role"] == "system" for message in chat):
            chat = _alternating(chat, ())
        try:
            text = self._apply(chat, reply)
        except PromptError:
            text = self._apply(_alternating(chat, ("system",) if self._takes_system else ()), reply)
        return self.opened(text) if reply else text

    def opened(self, prompt: str) -> str:
        """Open the assistant's turn in a rendered prompt, if the template ignores `add_generation_prompt`."""
        surplus, opening = self._missing_opening
        return prompt.removesuffix(surplus) + opening

    @cached_property
    def _missing_opening(self) -> tuple[str, str]:
        """The text to take off the end of a rendered prompt, and the text to add, to reach the start of an answer."""
        try:
            asked, answered = self._apply(_QUESTION, True), self._apply(_EXCHANGE, False)
            if asked != self._apply(_QUESTION, False):
                return "", ""
        except PromptError:
            return "", ""
        without, with_answer = _PLACEHOLDER.split(asked), _PLACEHOLDER.split(answered)
        if without[1::2] != ["0"] or with_answer[1::2] != ["0", "1"]:
            return "", ""
        # A space before the answer belongs to its first token.
        ending, opening = without[2], with_answer[2].rstrip(" ")
        if ending.startswith(opening):  # the template always opens the turn
            return "", ""
        # A template may end a conversation with white space or EOS. Anything else is its way to ask for an answer.
        forms = (ending, ending.rstrip(), ending.rstrip().removesuffix(self.tokenizer.eos_token or ""))
        kept = next((form for form in forms if opening.startswith(form)), None)
        return ("", "") if kept is None else (ending[len(kept) :], opening[len(kept) :])

    @cached_property
    def before_answer(self) -> str:
        """The text that the template writes between a user's message and the answer."""
        return self._last_piece(_QUESTION, reply=True)

    @cached_property
    def after_answer(self) -> str:
        """The text that the template writes after the assistant's answer."""
        return self._last_piece(_EXCHANGE, reply=False)

    def _last_piece(self, chat: Chat, reply: bool) -> str:
        try:
            _, found, piece = self.render(chat, reply).rpartition(chat[-1]["content"])
        except PromptError:
            return ""
        return piece if found else ""

    def locate(self, chat: Chat, text: str) -> Iterator[tuple[int, int, int]]:
        """Yield each message's index, start and end in its rendered `text`, from the end backwards.

        The template is rendered around placeholders, so no message can be taken for part of it.
        """
        blank = [{**message, "content": f"\ufdd1{i}\ufdd1"} for i, message in enumerate(chat)]
        pieces = _PLACEHOLDER.split(self.render(blank))
        end = len(text) - len(pieces.pop())
        while pieces:
            index, before = int(pieces.pop()), pieces.pop()
            content = chat[index]["content"]
            # A template may trim the message.
            forms = (content, content.rstrip(" "), content.rstrip(), content.lstrip(), content.strip())
            found = next((form for form in forms if text.endswith(before + form, 0, end)), None)
            if found is None:
                raise PromptError(
                    f"the chat template rewrites message {index}, so its own tokens cannot be found"
                )
            yield index, end - len(found), end
            end -= len(found) + len(before)


def _alternating(chat: Chat, leading: tuple[str, ...]) -> Chat:
    """Merge a chat into alternating turns. A system message becomes the user's, unless its role may lead."""
    roles = [message["role"] for message in chat]
    first = next((i for i, role in enumerate(roles) if role not in leading), len(roles))
    roles[first:] = ["user" if role == "system" else role for role in roles[first:]]
    turns = groupby(zip(roles, chat, strict=True), key=lambda pair: pair[0])
    return [{"role": role, "content": "\n\n".join(m["content"] for _, m in turn)} for role, turn in turns]
