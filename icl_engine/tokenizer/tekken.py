"""Mistral's `tekken.json` as a `tokenizers` pipeline and a chat template that give mistral-common's ids.

transformers' converter builds the pipeline. The tests named here are in tests/tokenizer/test_tokenizer_files.py.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

# Files up to v7 may leave their control tokens unlisted. The converter would then need mistral-common, which caps
# the version of NumPy.
_IMPLIED_CONTROLS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] "
    "[/SYSTEM_PROMPT] [TOOL_CONTENT]"
)

# The Jinja template that mistral-common generates gives other ids than its own encoder does:
# see test_mistral_commons_generated_template_gives_other_ids.
# Consecutive messages from the user, or from the assistant, make one turn.
_TURNS = r"""
{%- set users = messages | selectattr('role', 'eq', 'user') | list | length -%}
{%- if not users -%}
  {{- raise_exception('a chat needs a user message') -}}
{%- endif -%}
{%- set turn = namespace(parts=[], users_left=users) -%}
{%- set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | select | list -%}
{{- '<s>' -}}
{%- if not system_turns and (messages | rejectattr('role', 'eq', 'system') | first).role != 'user' -%}
  {{- '[INST][/INST]' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- set turn.parts = turn.parts + [message.content] -%}
  {%- set turn.users_left = turn.users_left - (1 if message.role == 'user' else 0) -%}
  {%- if loop.last or message.role == 'system' or message.role != loop.nextitem.role -%}
    {%- set text = turn.parts | select | join('\n\n') -%}
    {%- set turn.parts = [] -%}
    {%- if message.role == 'user' -%}
      {%- set lead = [] if system_turns or turn.users_left else system -%}
      {{- '[INST]' + (lead + [text]) | join('\n\n') + '[/INST]' -}}
    {%- elif message.role == 'assistant' -%}
      {{- text.rstrip(' ') + '</s>' -}}
    {%- elif message.role != 'system' -%}
      {{- raise_exception('a role is system, user or assistant, not ' + message.role) -}}
    {%- elif system_turns -%}
      {{- '[SYSTEM_PROMPT]' + text + '[/SYSTEM_PROMPT]' -}}
    {%- endif -%}
  {%- endif -%}
{%- endfor -%}
"""
# This says for each version whether a system message is a turn of its own. If not, it leads the last user turn.
_SYSTEM_TURNS = {"v3": False, "v7": True, "v11": True, "v13": True}


def convert(stored: dict[str, Any], added: dict[int, str]) -> Tokenizer:
    """Convert the content of a tekken.json. `added` holds the folder's own names for control tokens, by id."""
    from transformers.integrations.mistral import MistralConverter

    config = stored["config"]
    if stored.get("special_tokens") is None and config["version"] in ("v3", "v7"):
        names = dict(enumerate(_IMPLIED_CONTROLS.split())) | added
    else:
        names = {token["rank"]: token["token_str"] for token in stored["special_tokens"]} | added
    controls = [
        {"rank": index, "token_str": names.get(index, f"<SPECIAL_{index}>")}
        for index in range(config["default_num_special_tokens"])
    ]
    with TemporaryDirectory() as folder:  # the converter takes the names from a file alone
        path = Path(folder, "tekken.json")
        path.write_text(json.dumps(stored | {"special_tokens": controls}))
        spec = json.loads(MistralConverter(str(path)).converted().to_str())
    vocabulary, size = spec["model"]["vocab"], config["default_vocab_size"]
    if sorted(vocabulary.values()) != list(range(size)):
        raise ValueError(f"it does not hold {size} different tokens")
    # Stored recipes hold a digest of the merges in this order.
    spec["model"]["merges"].sort(key=lambda pair: (vocabulary["".join(pair)], len(pair[0])))
    return Tokenizer.from_str(json.dumps(spec))


def chat_template(version: str, tokenizer: Tokenizer) -> str | None:
    """Return the version's template, or None if its chats hold more than turns or a control token was renamed."""
    if version not in _SYSTEM_TURNS:
        return None
    needed = ["<s>", "</s>", "[INST]", "[/INST]"]
    if _SYSTEM_TURNS[version]:
        needed += ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
    if any(tokenizer.token_to_id(control) is None for control in needed):
        return None
    return f"{{%- set system_turns = {_SYSTEM_TURNS[version]} -%}}{_TURNS}"


def is_tekken(vocabulary: Any) -> bool:
    """Tell whether a tokenizer.json's vocabulary is laid out as Mistral's: 1,000 control tokens, then the bytes."""
    return isinstance(vocabulary, dict) and (vocabulary.get("</s>"), vocabulary.get("Ā")) == (2, 1000)
