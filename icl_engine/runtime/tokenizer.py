"""From prompts to transformers' token ids, except that data never becomes a control token."""

import json
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from icl_engine.errors import PromptError
from icl_engine.runtime.template import Chat, ChatTemplate
from icl_engine.runtime.tokenizer_files import load_tokenizer

# Noncharacters. One breaks up a control token in data while the template is rendered. The other
# spells the aliases of the template's own control tokens.
_BREAK, _ALIAS = "\ufdd0", "\ufdd2"


class Tokenizer:
    def __init__(self, folder: Path, model: str) -> None:
        self.model = model
        self.source = load_tokenizer(folder, model)
        added = self.source.backend_tokenizer.get_added_tokens_decoder()
        template = str(self.source.chat_template)
        self.controls = {
            token.content: index
            for index, token in added.items()
            if token.special or (token.content.strip() and token.content in template)
        }
        self._special = {index: token.content.casefold() for index, token in added.items() if token.special}
        longest_first = "|".join(map(re.escape, sorted(self.controls, key=len, reverse=True))) or "(?!)"
        self._control = re.compile(f"(?<!{_BREAK})(?:{longest_first})")
        self._control_start = re.compile(f"(?={longest_first})")

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.source, self.model)

    def decode(self, tokens: Sequence[int], kept: Collection[str] = ()) -> str:
        """Without special tokens, but for those that are `kept` (in lower case)."""
        shown = [token for token in tokens if token not in self._special or self._special[token] in kept]
        return self.source.backend_tokenizer.decode(shown, skip_special_tokens=False)

    def count(self, text: str) -> int:
        _check_unicode(text)
        return len(self.source(text, add_special_tokens=False, verbose=False)["input_ids"])

    def encode_text(self, text: str) -> list[int]:
        """As it stands: control tokens are read, and the tokenizer adds its own."""
        _check_unicode(text)
        return self.source(text, verbose=False)["input_ids"]

    def encode_data(self, text: str) -> list[int]:
        """The same, but all of it is text."""
        _check_unicode(text)
        if self._escape(text) == text:
            return self.encode_text(text)
        tokenizer, original = self._aliased
        encoding = tokenizer.encode(text)
        added = encoding.special_tokens_mask
        return [t if own else original.get(t, t) for t, own in zip(encoding.ids, added, strict=True)]

    def encode_chat(self, chat: Chat) -> list[int]:
        return self._encode_rendered(self.template.render(self._escaped(chat)))[0]

    def encode_answer(self, chat: Chat, answer: str) -> list[int]:
        """The tokens that follow `encode_chat(chat)` when the assistant says `answer`, to the template's end."""
        before = self.template.render(self._escaped(chat))
        after = self.template.render(
            self._escaped([*chat, {"role": "assistant", "content": answer}]), reply=False
        )
        prompt, whole = self._encode_rendered(before)[0], self._encode_rendered(after)[0]
        if whole[: len(prompt)] == prompt:
            return whole[len(prompt) :]
        # The answer merges with the prompt's last token, or the template renders a finished chat otherwise.
        return self._encode_rendered(
            after[len(before) :] if after.startswith(before) else self._escape(answer)
        )[0]

    def template_tokens(self, chat: Chat, final_only: bool) -> list[int]:
        """The positions of the tokens that the template adds, or of those after the last user message."""
        users = [i for i, message in enumerate(chat) if message["role"] == "user"]
        if not users:
            raise PromptError("a chat needs a user message to be scored")
        chat = self._escaped(chat)
        text = self.template.render(chat)
        offsets, messages = self._encode_rendered(text)[1], []
        for index, *bounds in self.template.locate(chat, text):
            start, end = (at - text.count(_BREAK, 0, at) for at in bounds)
            if final_only and index == users[-1]:
                return [i for i, (first, _) in enumerate(offsets) if first >= end]
            messages.append((start, end))
        if final_only:
            raise PromptError("the chat template leaves out the last user message")
        return [
            i for i, (a, b) in enumerate(offsets) if not any(a < end and start < b for start, end in messages)
        ]

    def _escape(self, text: str) -> str:
        if re.search("[\ufdd0-\ufdd2]", text):
            raise PromptError("a message holds one of the noncharacters U+FDD0 to U+FDD2, which are reserved")
        return self._control_start.sub(_BREAK, text)

    def _escaped(self, chat: Chat) -> Chat:
        return [{**message, "content": self._escape(message["content"])} for message in chat]

    def _encode_rendered(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids and character offsets. The whole prompt is tokenised at once, so tokens merge as they would."""
        _check_unicode(text)
        if _BREAK not in text:
            plain = self.source(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            return plain["input_ids"], plain["offset_mapping"]
        tokenizer, original = self._aliased
        text = self._control.sub(lambda found: self._alias(found[0]), text).replace(_BREAK, "")
        encoding = tokenizer.encode(text, add_special_tokens=False)
        return [original.get(token, token) for token in encoding.ids], encoding.offsets

    def _alias(self, control: str) -> str:
        """A spelling of the same length that data cannot hold, so that offsets stay right."""
        return (_ALIAS + chr(0xF0000 + list(self.controls).index(control))).ljust(len(control), _ALIAS)

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """A copy of the tokenizer that knows control tokens by their aliases alone, and their real ids."""
        spec = json.loads(self.source.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        real = {}
        for token in spec["added_tokens"]:
            if token["content"] in self.controls:
                token["content"] = self._alias(token["content"])
            real[token["content"]] = token["id"]
        tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
        return tokenizer, {tokenizer.token_to_id(content): index for content, index in real.items()}


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"it is not valid Unicode: {error}") from error
