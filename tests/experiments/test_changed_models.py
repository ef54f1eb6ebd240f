"""`predict` and `export` refuse a model or an encoder that is no longer the run's, and name what has changed."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from checkpoints import CHATML, load_reference, make_checkpoint
from oracle import edit_json
from scripted import numbered_task
from sentence_transformers import SentenceTransformer

import icl_engine as icl
from icl_engine.choices import DEFAULT_ENCODER
from icl_engine.cli.main import main

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("no_charts", "own_calibrations")]
TASK = numbered_task(("yes", "no"), train=12, test=2)


@pytest.fixture
def model(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(engine.name, Path("model"))
    icl.amplify(folder, TASK, method="random-fixed", shots=1, reading="free", out="run")
    return folder


def lower_the_case(folder):
    edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})


CHANGES = {
    "chat template": lambda folder: (folder / "chat_template.jinja").write_text("Hello" + CHATML),
    "tokenizer": lower_the_case,
    "config (rms_norm_eps)": lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1),
    "end tokens": lambda folder: edit_json(folder / "generation_config.json", eos_token_id=[2, 9]),
    "weights": lambda folder: make_checkpoint(folder, seed=1),
}


@pytest.mark.parametrize("part", CHANGES)
def test_the_part_that_changed_is_named(model, capsys, part):
    CHANGES[part](model)
    for condition in ("amplified", "few-shot"):
        with pytest.raises(icl.Error) as refusal:
            icl.load_run("run").predict(["a"], condition)
        assert f"differs in its {part}." in str(refusal.value)
        assert main(["export", "run", "--condition", condition, "--model", "model"]) == 2
        assert f"differs in its {part}." in capsys.readouterr().err


def test_a_copy_that_was_only_saved_anew_serves(model):
    expected = icl.load_run("run").predict(["the film"])
    load_reference(model).save_pretrained(
        shutil.copytree(model, "copy", ignore=lambda *_: ["model.safetensors"]), max_shard_size="90KB"
    )
    config = json.loads(Path("copy/config.json").read_text())
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "transformers_version": "4.40.0"}
    Path("copy/config.json").write_text(json.dumps(config))
    assert icl.load_run("run").predict(["the film"], model="copy") == expected


@pytest.mark.parametrize(
    ("part", "named"), [("chat template", "config, tokenizer or chat template"), ("weights", "weights")]
)
def test_a_released_run_notices_a_change_too(tmp_path, part, named):
    release = Path(__file__).parents[1] / "release/0.8.0"
    CHANGES[part](folder := shutil.copytree(release / "speaker", tmp_path / "speaker"))
    with pytest.raises(icl.Error, match=f"differs in its {named}\\."):
        icl.load_run(release / "tuned").predict(["a"], model=folder)


def test_an_encoder_with_other_weights_is_refused(engine, tmp_path):
    encoder, folder = SentenceTransformer(DEFAULT_ENCODER, device="cpu"), str(tmp_path / "encoder")
    encoder.save(folder)
    icl.amplify(engine, TASK, method="random-fixed", shots=1, encoder=folder, out=tmp_path / "run")
    assert icl.load_run(tmp_path / "run").predict(["row 3."], "embeddings")[0].label
    torch.manual_seed(0)
    for weight in encoder.parameters():
        weight.data *= 1 + 0.05 * torch.randn_like(weight)
    encoder.save(folder)
    for condition in ("embeddings", "retrieval"):
        with pytest.raises(icl.Error, match=r"the encoder .* has changed since the run"):
            icl.load_run(tmp_path / "run").predict(["row 3."], condition)
    assert icl.load_run(tmp_path / "run").predict(["row 3."], "few-shot")[0].label
