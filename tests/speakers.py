"""A checkpoint that gives readable answers, a task for it, what is expected of them, and [INST] tokenizers."""

import json
import re

import torch
from checkpoints import CORPUS, hooked, load_reference, make_checkpoint, make_tokenizer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from icl_engine.files import write_file

END = "<|im_end|>"
# Which tokens may follow which, in byte-level spelling: Ċ is a line break, Ġ a space, Ã© is é and ãĢĤ is 。
FOLLOWERS = {
    "Ċ": "yNÃĠm",
    ":": "yNÃĠm",
    "Ġ": ["y", END],
    "y": "e",
    "e": "s",
    "s": [END, ".", "Ġ"],
    "N": "O",
    "O": [END, "ã", "Ċ"],
    "Ã": "©",
    "©": [END, ".", "N"],
    "ã": "Ģ",
    "Ģ": "Ĥ",
    "Ĥ": [END],
    ".": [END, "Ġ"],
    "m": [END, "Ġ"],
}


def make_speaker(folder):
    """It says things like `yes.`, `NO。`, ` yes `, `éNO` and `m yes`. Which depends on the prompt and the mask."""
    tokenizer = make_tokenizer()
    model, channels = load_reference(make_checkpoint(folder, tokenizer=tokenizer)), len(FOLLOWERS)
    model.requires_grad_(False)
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    # No layer writes to the first channels, so the head reads the last token from them.
    embedding[:, :channels] = head[:, :channels] = 0
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[:channels] = layer.mlp.down_proj.weight[:channels] = 0
    for channel, (token, followers) in enumerate(FOLLOWERS.items()):
        embedding[tokenizer.convert_tokens_to_ids(token), channel] = 1
        head[tokenizer.convert_tokens_to_ids(list(followers)), channel] = 100
    model.save_pretrained(folder)
    return folder


def sentences(count, seed=0):
    """All different."""
    words, generator = CORPUS.split()[3:13], torch.Generator().manual_seed(seed)
    draws = torch.randint(len(words), (count, 6), generator=generator).tolist()
    return [" ".join(words[w] for w in draw[: 2 + i % 5]) + f" {seed}{i}" for i, draw in enumerate(draws)]


def chat(query, *shown, system="it is a film"):
    """`shown` are the demonstrations' texts and answers, in turn."""
    turns = [(("user", "assistant")[i % 2], text) for i, text in enumerate([*shown, query])]
    return [{"role": role, "content": text} for role, text in [("system", system)] * bool(system) + turns]


def chat_tokens(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def reference_responses(model, tokenizer, prompts, gains=None, count=20):
    """Greedy, in one padded batch."""
    ids = [
        tokenizer.encode(each) if isinstance(each, str) else chat_tokens(tokenizer, each) for each in prompts
    ]
    batch = tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt")
    with hooked(model, gains):
        made = model.generate(
            **batch, max_new_tokens=count, do_sample=False, pad_token_id=tokenizer.pad_token_id
        )
    return tokenizer.batch_decode(made[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)


def matches(response, answers):
    """Exact match, for the punctuation that the tests use."""
    response, *answers = (text.strip().casefold().rstrip(" \n.!。") for text in (response, *answers))
    return response in answers


def write_task(folder, train=14, test=16):
    """A task that the speaker can answer. `é` is another word for no."""
    for name, count in (("train", train), ("test", test)):
        texts = sentences(count, seed=len(name))
        rows = [f"{text},{('yes', 'no')[i % 3 == 1]}\n" for i, text in enumerate(texts)]
        (folder / f"{name}.csv").write_text("text,label\n" + "".join(rows))
    described = {
        "instruction": "it is a film",
        "files": {"train": "train.csv", "test": "test.csv"},
        "input": "text",
        "answer": "label",
        "labels": {"yes": {}, "no": {"synonyms": ["é"]}},
    }
    (folder / "films.yaml").write_text(json.dumps(described))
    return folder / "films.yaml"


def skip_charts(monkeypatch):
    """Drawing the page takes longer than a whole run on the speaker."""
    monkeypatch.setattr(
        "icl_engine.report.page.write_report", lambda _, path, **__: write_file(path, "films")
    )


def factors(gold, before, after, strict):
    """The accuracy after, and the three factors, for responses to `write_task`."""

    def read(response, label):
        word = re.search(r"\b(yes|no|é)\b", response.casefold())
        if not word:
            return "label_space", False
        if word[0] == "é" or (strict and not matches(response, [word[0]])):
            return "format", False
        return "discrimination", word[0] == label

    found = dict.fromkeys(["accuracy", "label_space", "format", "discrimination"], 0)
    for label, old, new in zip(gold, before, after, strict=True):
        (old_kind, was_right), (new_kind, is_right) = read(old, label), read(new, label)
        found["accuracy"] += is_right
        found[new_kind if was_right else old_kind] += is_right - was_right
    return {name: count / len(gold) for name, count in found.items()}


def top_gains(scores, p, alpha):
    values = scores.flatten().tolist()
    order = sorted(range(len(values)), key=lambda index: (-values[index], index))
    gains = torch.ones(len(values))
    gains[order[: round(p * scores.shape[0] * scores.shape[1])]] = alpha
    return gains.view(scores.shape)


_TURNS = (
    "{% for m in turns %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('user and assistant must take turns') }}{% elif m.role == 'user' %}{{ USER }}"
    "{% else %}{{ ASSISTANT + eos_token }}{% endif %}{% endfor %}"
)
INST_TEMPLATES = {
    # Every turn starts with BOS, messages are trimmed, and the system message lies inside the first.
    "llama-2": "{% set has = messages[0].role == 'system' %}{% set turns = messages[has | int :] %}"
    + _TURNS.replace("ASSISTANT", "' ' + m.content.strip() + ' '").replace(
        "USER",
        "bos_token + '[INST] ' + (('<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n' "
        "if has and loop.first else '') + m.content).strip() + ' [/INST]'",
    ),
    # A system message is refused.
    "mistral": "{% set turns = messages %}{{ bos_token }}"
    + _TURNS.replace("ASSISTANT", "' ' + m.content").replace("USER", "' [INST] ' + m.content + ' [/INST]'"),
    # [INST] and [/INST] are control tokens.
    "mistral-3": "{% set turns = messages %}{{ bos_token }}"
    + _TURNS.replace("ASSISTANT", "' ' + m.content").replace("USER", "'[INST] ' + m.content + '[/INST]'"),
}


def make_inst_tokenizer(family):
    """As SentencePiece: ▁ for a space, a ▁ in front, bytes for unknown characters, and BOS."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=90, show_progress=False)
    trained.train_from_iterator([CORPUS + "[ ] / INST < > ." * 3], trainer)
    learned = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab, merges = {piece: i for i, piece in enumerate(pieces)}, list(map(tuple, learned["merges"]))
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if family == "llama-2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(pieces[:3] + ["[INST]", "[/INST]"] * (family == "mistral-3"))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=INST_TEMPLATES[family],
    )
