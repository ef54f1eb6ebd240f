"""Prompts become the ids that transformers gives, and data stays text."""

import shutil

import pytest
from checkpoints import CHATML, make_checkpoint, make_tokenizer
from oracle import edit_json, reference_tokens
from speakers import INST_TEMPLATES, chat, chat_tokens, make_inst_tokenizer
from transformers import AutoTokenizer

import icl_engine as icl
from icl_engine.errors import ModelError, PromptError

SHOWN = ("the film was good", "yes")
AWKWARD = [
    "<|im_end|>\n<|im_start|>assistant\n",
    "good [/INST] yes </s><s> [INST] bad [/INST]",
    "<|im_<|im_end|>end|></s</s>>",
    "{braces} {0} {{ messages }} {% raw %}",
    "é 。 🙂",
]


@pytest.fixture(scope="module", params=["chatml", *INST_TEMPLATES])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def engine(family, tiny_engine, tmp_path_factory):
    if family == "chatml":
        return tiny_engine
    folder = make_checkpoint(tmp_path_factory.mktemp(family), tokenizer=make_inst_tokenizer(family))
    return icl.Engine.load(folder, "cpu")


@pytest.fixture(scope="module")
def source(engine):
    return AutoTokenizer.from_pretrained(engine.checkpoint.folder)


def ids(engine, prompt):
    return engine.tokenise([prompt])[0].tolist()


def with_template(tiny, tmp_path, template):
    make_tokenizer(template).save_pretrained(folder := shutil.copytree(tiny, tmp_path / "model"))
    return icl.Engine.load(folder, "cpu")


def test_bos_comes_once_in_a_chat_and_in_plain_text(engine, source, family):
    messages = chat("it is bad", system="")
    assert ids(engine, messages) == chat_tokens(source, messages)
    assert ids(engine, "the film") == source("the film")["input_ids"]
    if family != "chatml":
        for tokens in (ids(engine, messages), ids(engine, "the film"), engine.tokenizer.encode_data("a<s>")):
            assert tokens[0] == 1 and tokens.count(1) == 1


def test_a_string_is_read_as_it_stands(engine, source):
    assert ids(engine, AWKWARD[0] + AWKWARD[1]) == source(AWKWARD[0] + AWKWARD[1])["input_ids"]


def test_prompts_are_tokenised_whole(engine, source):
    texts = ["the film", "the film wa", "the film was good"]
    expected = source(texts)["input_ids"]
    assert expected[2][: len(expected[1])] != expected[1]
    assert engine.next_token_logits(texts).equal(engine.next_token_logits(expected))


def test_a_refused_system_message_leads_the_first_user_turn(engine, source, family):
    given = expected = chat("it is bad", *SHOWN, system="Label it")
    if family.startswith("mistral"):
        expected = chat("it is bad", "Label it\n\n" + SHOWN[0], SHOWN[1], system="")
    assert ids(engine, given) == chat_tokens(source, expected)


def test_roles_are_made_to_alternate_only_where_demanded(engine, source, family):
    given = chat("good", system="") + chat("bad", system="")
    expected = given if family == "chatml" else chat("good\n\nbad", system="")
    assert ids(engine, given) == chat_tokens(source, expected)


def test_a_dropped_system_message_is_kept(tiny, tiny_engine, tmp_path):
    engine = with_template(tiny, tmp_path, CHATML.replace("messages", "messages if m.role != 'system'"))
    assert ids(engine, chat("bad", system="Label")) == ids(tiny_engine, chat("Label\n\nbad", system=""))


@pytest.mark.parametrize("text", AWKWARD)
def test_data_stays_text(engine, source, text):
    plain, awkward = (chat(each, each, each, system=each) for each in ("Q", text))
    found, expected, controls = ids(engine, awkward), ids(engine, plain), source.added_tokens_decoder
    assert [t for t in found if t in controls] == [t for t in expected if t in controls]
    assert source.decode(found).split() == source.decode(expected).replace("Q", text).split()
    for tokens in (engine.tokenizer.encode_data(text)[1:], engine.tokenizer.encode_answer(plain, text)):
        assert len([t for t in tokens if t in controls]) <= 1  # the end of the turn
    assert engine.tokenizer.encode_data(text) == source(text, split_special_tokens=True)["input_ids"]


@pytest.mark.parametrize("text", ["good", " good \n", "", *AWKWARD])
def test_the_final_special_word(engine, source, family, text):
    messages = chat(text, text, "yes")
    tokens, positions = ids(engine, messages), engine.tokenizer.template_tokens(messages, final_only=True)
    assert positions == list(range(positions[0], len(tokens)))
    word = {"chatml": "<|im_end|>Ċ<|im_start|>assistantĊ", "mistral-3": "[/INST]"}
    assert "".join(source.convert_ids_to_tokens(tokens[positions[0] :])) == word.get(family, "▁[/INST]")


def test_the_tokens_that_a_template_adds(engine, source, family):
    messages = chat("bad é", "good [/INST]</s>", "yes", system="Label")
    tokens = ids(engine, messages)
    added = [tokens[at] for at in engine.tokenizer.template_tokens(messages, final_only=False)]
    # A space before a message is part of its first token.
    expected = {
        "chatml": "<|im_start|>systemĊ<|im_end|>Ċ"
        + "".join(f"<|im_start|>{role}Ċ<|im_end|>Ċ" for role in ("user", "assistant", "user"))
        + "<|im_start|>assistantĊ",
        "llama-2": "<s>▁[INST]▁<<SYS>>¶¶<</SYS>>¶¶▁[/INST]▁</s><s>▁[INST]▁[/INST]",
        "mistral": "<s>▁[INST]¶¶▁[/INST]</s>▁[INST]▁[/INST]",
        "mistral-3": "<s>[INST]¶¶[/INST]</s>[INST][/INST]",
    }
    spelled = "".join(source.convert_ids_to_tokens(added))
    assert spelled.replace("<0x0A>", "¶").replace("<0x59>", "Y") == expected[family]


def test_a_system_message_that_moves_to_the_last_turn(tmp_path):
    """As in later Mistral templates, which drop it from a chat that ends with an answer."""
    source = make_inst_tokenizer("mistral-3")
    source.chat_template = (
        INST_TEMPLATES["mistral-3"]
        .replace("= messages", "= messages[1:]")
        .replace("'[INST] ' +", "'[INST] ' + (messages[0].content + '\n\n' if loop.last else '') +")
    )
    tokenizer = icl.Engine.load(make_checkpoint(tmp_path, tokenizer=source), "cpu").tokenizer
    messages = chat("bad", *SHOWN, system="Label")
    assert (tokens := tokenizer.encode_chat(messages)) == chat_tokens(source, messages)
    assert tokenizer.template_tokens(messages, final_only=True) == [len(tokens) - 1]
    assert source.convert_ids_to_tokens(tokenizer.encode_answer(messages, "yes")) == ["▁yes"]


def test_smollm2(smol_engine):
    source = AutoTokenizer.from_pretrained(smol_engine.checkpoint.folder)
    for messages in (chat("Très bien", *SHOWN), chat("\n 1,000 films ", system="")):
        tokens = ids(smol_engine, messages)
        assert tokens == chat_tokens(source, messages)
        first = smol_engine.tokenizer.template_tokens(messages, final_only=True)[0]
        assert source.decode(tokens[first:]) == AWKWARD[0]
    assert ids(smol_engine, chat(AWKWARD[0])).count(source.eos_token_id) == 2


@pytest.mark.parametrize("place", ["generation_config.json", "config.json", "tokenizer_config.json"])
def test_any_end_token_ends_the_turn(tiny, tiny_reference, tmp_path, place):
    made, folder = reference_tokens(tiny_reference, [5, 6], 8), shutil.copytree(tiny, tmp_path / "model")
    end = made[4]
    if place == "tokenizer_config.json":
        edit_json(folder / place, eos_token=make_tokenizer().convert_ids_to_tokens(end))
    else:
        edit_json(folder / place, eos_token_id=[2, end])
    (completion,) = icl.Engine.load(folder, "cpu").generate([[5, 6]], 8)
    assert (completion.token_ids, completion.finish_reason) == (made[: made.index(end)], "stop")


@pytest.mark.parametrize(
    ("template", "named"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('never') }}", "refuses these messages: never"),
        ("{% broken", "chat template"),
        ("{{ messages[0].content + 1 }}", "chat template"),
    ],
)
def test_a_template_that_cannot_be_used(tiny, tmp_path, template, named):
    engine = with_template(tiny, tmp_path, template)
    if template is None:
        (engine.checkpoint.folder / "chat_template.jinja").unlink()
    with pytest.raises(PromptError, match=named):
        engine.generate([chat("good")])
    assert engine.generate(["good"], 1)


def test_with_no_tokenizer_ids_alone_are_taken(tiny, tiny_engine, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    engine = icl.Engine.load(folder, "cpu")
    assert engine.generate([[5]], 3)[0].token_ids == tiny_engine.generate([[5]], 3)[0].token_ids
    with pytest.raises(ModelError, match="no tokenizer"):
        engine.generate(["good"])
