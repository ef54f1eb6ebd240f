"""Checkpoints as fine-tuning leaves them answer as the published one does."""

import shutil

import pytest
from checkpoints import CHATML, make_checkpoint, make_tokenizer
from oracle import edit_json
from scripted import numbered_task
from speakers import chat, make_inst_tokenizer, make_speaker, sentences
from tokenizers import processors

import icl_engine as icl
from icl_engine.harness import EngineLM

pytestmark = pytest.mark.filterwarnings("ignore")
CHATS = [chat(text, "good", "yes") for text in sentences(6)]
TURNS = CHATML.partition("{% if add_generation_prompt %}")[0]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return icl.Engine.load(make_speaker(tmp_path_factory.mktemp("speaker")), "cpu")


@pytest.fixture
def copy(published, tmp_path):
    return shutil.copytree(published.name, tmp_path / "copy")


def test_the_templates_end_of_turn_ends_a_turn(published, copy):
    edit_json(copy / "tokenizer_config.json", eos_token="<|pad|>")
    for name in ("config.json", "generation_config.json"):
        edit_json(copy / name, eos_token_id=0)
    engine, task = icl.Engine.load(copy, "cpu"), numbered_task(("yes", "no"), 4, 4)
    assert engine.generate(CHATS) == published.generate(CHATS)
    assert "stop" in {each.finish_reason for each in engine.generate(CHATS)}
    found = icl.compare(engine, task, settings="zero-shot", reading="ranked")
    edit_json(copy / "generation_config.json", eos_token_id=[0, 2])
    assert found.responses == icl.compare(copy, task, settings="zero-shot", reading="ranked").responses
    assert max(each["ranked"]["probabilities"]["yes"] for each in found.responses) > 0.99


def test_an_end_of_turn_that_is_no_single_token_ends_a_turn(copy, monkeypatch):
    (copy / "chat_template.jinja").write_text(CHATML.replace("<|im_end|>", "<|eot|>"))
    engine = icl.Engine.load(copy, "cpu")
    said = engine.tokenizer.encode_text("yes<|eot|>\nand more")
    made = iter(said)
    monkeypatch.setattr(engine.decoder, "_choose", lambda *_: [next(made)])
    (found,) = engine.generate(CHATS[:1], len(said))
    assert (found.text, found.finish_reason) == ("yes", "stop")


@pytest.mark.parametrize(
    "template",
    [TURNS, TURNS + "{{ eos_token }}", TURNS + "{{ '<|im_start|>assistant\n' }}"],
    ids=["never", "ends in EOS", "always"],
)
def test_the_assistants_turn_is_opened_whatever_add_generation_prompt_does(published, copy, template):
    (copy / "chat_template.jinja").write_text(template)
    engine = icl.Engine.load(copy, "cpu")
    assert engine.tokens_of(CHATS[0]).tolist() == published.tokens_of(CHATS[0]).tolist()
    assert EngineLM(engine).apply_chat_template(CHATS[0]) == EngineLM(published).apply_chat_template(CHATS[0])
    assert icl.neuron_scores(engine, CHATS).equal(icl.neuron_scores(published, CHATS))
    attributions = (icl.neuron_scores(x, CHATS, "attribution", ["yes"] * 6) for x in (engine, published))
    assert next(attributions).equal(next(attributions))


@pytest.mark.parametrize("family", ["byte-level", "sentencepiece"])
def test_no_eos_follows_a_prompt_or_a_continuation(tmp_path, family):
    tokenizer = make_tokenizer() if family == "byte-level" else make_inst_tokenizer("mistral")
    clean = icl.Engine.load(make_checkpoint(tmp_path / "clean", tokenizer=tokenizer), "cpu")
    if family == "byte-level":
        ending = processors.TemplateProcessing("$A <|im_end|>", special_tokens=[("<|im_end|>", 2)])
        tokenizer.backend_tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), ending])
    else:
        tokenizer.add_bos_token = tokenizer.add_eos_token = True
    assert tokenizer.encode("the film")[-1] == tokenizer.eos_token_id
    engine = icl.Engine.load(make_checkpoint(tmp_path / "tuned", tokenizer=tokenizer), "cpu")
    assert engine.tokens_of("the film").tolist() == clean.tokens_of("the film").tolist()
    assert engine.tokenizer.encode_data("a </s> <|im_end|>") == clean.tokenizer.encode_data(
        "a </s> <|im_end|>"
    )
    assert engine.loglikelihood(["the film"], [" was good"]) == clean.loglikelihood(
        ["the film"], [" was good"]
    )


@pytest.mark.parametrize("family", ["llama-2", "mistral", "mistral-3"])
def test_sentencepieces_space_stays_in_a_text_and_does_not_open_an_answer(tmp_path, monkeypatch, family):
    tokenizer = make_inst_tokenizer(family)
    engine = icl.Engine.load(make_checkpoint(tmp_path, tokenizer=tokenizer), "cpu")
    word = tokenizer.convert_tokens_to_ids("\u2581yes")
    monkeypatch.setattr(engine.decoder, "_choose", lambda logits, *_: [word] * len(logits))
    prompts = ["it is the", tokenizer.encode("it is the"), CHATS[0], [tokenizer.bos_token_id]]
    assert [each.text for each in engine.generate(prompts, 2)] == [" yes yes"] * 2 + ["yes yes"] * 2
    assert engine.generate(prompts[:1], 2, stop=" y") == [icl.Completion("", [], "stop")]
