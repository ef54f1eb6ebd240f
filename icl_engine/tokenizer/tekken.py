"""Mistral's `tekken.json` as a `tokenizers` pipeline and a chat template that give mistral-common's ids.

transformers needs mistral-common for the template, and for files that do not list their control tokens.
"""

from base64 import b64decode
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

# The format's control tokens by id, which files up to v7 may leave unsaid.
_IMPLIED_CONTROLS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] "
    "[/SYSTEM_PROMPT] [TOOL_CONTENT]"
)

# Messages in a row from the user, or from the assistant, make one turn.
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
# Whether a system message is a turn of its own. If not, it leads the last user turn.
_SYSTEM_TURNS = {"v3": False, "v7": True, "v11": True, "v13": True}


def convert(stored: dict[str, Any], added: dict[int, str]) -> Tokenizer:
    from transformers.convert_slow_tokenizer import bytes_to_unicode
    from transformers.tokenization_utils_base import generate_merges

    config, spelling = stored["config"], bytes_to_unicode()
    reserved, size = config["default_num_special_tokens"], config["default_vocab_size"]
    if stored.get("special_tokens") is None and config["version"] in ("v3", "v7"):
        names = dict(enumerate(_IMPLIED_CONTROLS.split()))
    else:
        names = {token["rank"]: token["token_str"] for token in stored["special_tokens"]}
    names |= added
    controls = [names.get(index, f"<SPECIAL_{index}>") for index in range(reserved)]
    merged = {
        b64decode(token["token_bytes"]).decode("latin-1").translate(spelling): reserved + token["rank"]
        for token in stored["vocab"][: size - reserved]
    }
    vocabulary = merged | {name: index for index, name in enumerate(controls)}
    if sorted(vocabulary.values()) != list(range(size)):
        raise ValueError(f"it does not hold {size} different tokens")
    tokenizer = Tokenizer(models.BPE(vocabulary, generate_merges(merged), ignore_merges=True))
    tokenizer.add_special_tokens(controls)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(config["pattern"]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def chat_template(version: str, tokenizer: Tokenizer) -> str | None:
    """None for a version whose chats hold more than turns, and where a control token was renamed."""
    if version not in _SYSTEM_TURNS:
        return None
    needed = ["<s>", "</s>", "[INST]", "[/INST]"]
    if _SYSTEM_TURNS[version]:
        needed += ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
    if any(tokenizer.token_to_id(control) is None for control in needed):
        return None
    return f"{{%- set system_turns = {_SYSTEM_TURNS[version]} -%}}{_TURNS}"


def is_tekken(vocabulary: Any) -> bool:
    """Whether a tokenizer.json's vocabulary is laid out as Mistral's: 1,000 control tokens, then the bytes."""
    return isinstance(vocabulary, dict) and (vocabulary.get("</s>"), vocabulary.get("Ā")) == (2, 1000)
