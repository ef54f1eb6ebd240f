"""A run as a checkpoint that other programs serve: its chat template holds the prompt."""

import shutil
from pathlib import Path
from typing import Any, cast

import torch

from icl_engine.errors import ArgumentError, PromptError
from icl_engine.evaluation.same_model import check_same_model
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.model.checkpoint.folder import read_json, write_json
from icl_engine.predict.choosing import Chosen
from icl_engine.predict.mask_export import export
from icl_engine.report.model_card import model_card
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.tasks.task import category_of
from icl_engine.tokenizer.files import load_tokenizer
from icl_engine.tokenizer.stops import LINE_BREAK, LINE_ENDINGS
from icl_engine.tokenizer.tokenizer import Tokenizer

_PLACEHOLDER, _PROBE = "\ufdd1", "Is this an example?"
# Plain enough for llama.cpp's Jinja too. Each message is answered alone, so only the last user's is read.
_TEMPLATE = """\
{%- set query = namespace(text="") -%}
{%- for message in messages -%}
    {%- if message["role"] == "user" -%}
        {%- if message["content"] is string -%}
            {%- set query.text = message["content"] -%}
        {%- else -%}
            {%- set query.text = "" -%}
            {%- for part in message["content"] -%}
                {%- if part["type"] != "text" -%}
                    {{- raise_exception("This model reads text alone.") -}}
                {%- endif -%}
                {%- set query.text = query.text + part["text"] -%}
            {%- endfor -%}
        {%- endif -%}
    {%- endif -%}
{%- endfor -%}
"""
# A zero-width space after its first character keeps a control token's spelling in a message from being that token.
_KEEP_AS_TEXT = """\
{%- for control in CONTROLS -%}
    {%- set query.text = query.text | replace(control[0] + control[1], control[0] + "\u200b" + control[1]) -%}
{%- endfor -%}
"""


def export_run(chosen: Chosen, engine: Engine, group: str | None, out: Path, format: str, dtype: str) -> Path:
    """Write the chosen condition as a checkpoint or an adapter. `engine` has the run's model, loaded or not."""
    row, condition, source = chosen.row, chosen.condition, cast(Checkpoint, engine.checkpoint)
    wording = condition.format.wording
    if chosen.recipe.vectors and condition.interventions:
        raise ArgumentError(
            "the run's vector is a patch of the model's activations, which a checkpoint cannot hold: "
            "use `icl-engine predict`, or export another --condition"
        )
    if (
        condition.selector.shots
        or not condition.uses_model
        or row.condition in ("random", "combined")
        or row.reading != "free"
    ):
        raise ArgumentError(
            f"a checkpoint holds one prompt and one mask, and writes its answer, so it cannot do {row.name}: "
            "choose another --condition, or use `icl-engine predict`"
        )
    if wording.is_relabelled:
        raise ArgumentError(
            f"under {row.name} the model writes other words than the task's labels, and a checkpoint cannot turn "
            "them back: choose another --condition, or use `icl-engine predict`"
        )
    if wording.template and wording.template.takes_inputs_apart:
        raise ArgumentError(
            f"the template of {row.name} takes the inputs apart, and a checkpoint is given them as one message"
        )
    check_same_model(chosen.record, chosen.recipe, chosen.masks.values(), engine)
    query = chosen.query(_PROBE, group)
    mask = condition.interventions.get(category_of(chosen.task, query))
    if not isinstance(mask, Mask):
        mask = Mask(torch.ones(engine.config.layers, engine.config.neurons))
    template = _chat_template(chosen, engine, group)
    stop = chosen.recipe.end_of_answer if condition.format.stops else next(iter(engine.end_texts), None)

    def prepare(folder: Path) -> None:
        _write_template(folder, source, template, engine.tokenizer)
        write_json(folder / "generation_config.json", _generation_config(chosen, engine, stop))
        card = model_card(chosen.record, row, chosen.task.input_names, query.group, format == "ia3", stop)
        (folder / "README.md").write_text(card, "utf-8")
        chat = [{"role": "user", "content": _PROBE}]
        served = load_tokenizer(folder, engine.name).apply_chat_template(chat, return_dict=False)
        if served != engine.tokens_of(chosen.prompt(_PROBE, group)).tolist():
            raise PromptError(
                "a chat template cannot give this run's prompt token for token, as when its instruction or a "
                "demonstration holds a control token; export the mask's file instead"
            )

    return export(mask, source, out, format, dtype, prepare)


def _chat_template(chosen: Chosen, engine: Engine, group: str | None) -> str:
    prompt, tokenizer = chosen.prompt(_PLACEHOLDER, group), engine.tokenizer
    text = _opening(tokenizer) + prompt if isinstance(prompt, str) else tokenizer.template.render(prompt)
    before, _, after = text.rpartition(_PLACEHOLDER)
    controls = ", ".join(f"[{_literal(x[0])}, {_literal(x[1:])}]" for x in tokenizer.controls if len(x) > 1)
    return (
        _TEMPLATE
        + _KEEP_AS_TEXT.replace("CONTROLS", f"[{controls}]")
        + "{{- "
        + _literal(before)
        + " + (query.text | trim) + "
        + _literal(after)
        + " -}}"
    )


def _opening(tokenizer: Tokenizer) -> str:
    """Return what the tokenizer puts before plain text and leaves to a chat's template: BOS, and perhaps a space."""
    source, wanted = tokenizer.source, tokenizer.encode_text(_PROBE)
    openings = ["", source.bos_token, f"{source.bos_token} "] if source.bos_token else []
    return next((x for x in openings if source.encode(x + _PROBE, add_special_tokens=False) == wanted), "")


def _literal(text: str) -> str:
    """Write a text as a Jinja string, in which braces stay text."""
    return (
        '"' + text.translate({ord("\\"): "\\\\", ord('"'): '\\"', ord("\n"): "\\n", ord("\r"): "\\r"}) + '"'
    )


def _write_template(folder: Path, source: Checkpoint, template: str, tokenizer: Tokenizer) -> None:
    """Write the template in both places where programs look for it, and copy the tokenizer's files beside it."""
    for file in source.tokenizer_files:
        shutil.copyfile(file, folder / file.name)
    (folder / "chat_template.json").unlink(missing_ok=True)
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    path = folder / "tokenizer_config.json"
    settings = (read_json(path) if path.is_file() else {}) | {"chat_template": template}
    # An adapter has no config.json, which is what names the tokenizer's class for GPT-2 and OPT.
    if not (folder / "config.json").exists():
        settings.setdefault("tokenizer_class", type(tokenizer.source).__name__)
    write_json(path, settings | {"add_eos_token": False} if settings.get("add_eos_token") else settings)


def _generation_config(chosen: Chosen, engine: Engine, stop: str | None) -> dict[str, Any]:
    """Describe the run's decoding. Of the source's settings, which the engine ignored, only two token ids stay."""
    ends, source = list(engine.end_tokens), cast(Checkpoint, engine.checkpoint).generation_config
    own = {name: source[name] for name in ("bos_token_id", "pad_token_id") if name in source}
    if stop == LINE_BREAK:
        breaks = (engine.tokenizer.encode_after("x", ending)[0] for ending in LINE_ENDINGS)
        ends += [token for token in dict.fromkeys(breaks) if LINE_BREAK in engine.tokenizer.decode([token])]
    # Greedy, said so that llama.cpp and vLLM, which know no `do_sample`, are greedy too.
    greedy = {"do_sample": True, "top_k": 1, "max_new_tokens": chosen.condition.decoding.max_new_tokens}
    return own | greedy | {"eos_token_id": ends, "_from_model_config": False}
