import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from checkpoints import CHATML, load_reference, make_checkpoint
from huggingface_hub import constants
from oracle import distance, random_gains, random_tokens, reference_logits
from peft import AutoPeftModelForCausalLM, PeftModel
from processes import command, kill_export_after
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.model.checkpoint.shards import INDEX
from icl_engine.predict import mask_export as export
from icl_engine.predict.staging import staged

PROMPTS = [random_tokens(9), random_tokens(30, 1)]
VARIANTS = {
    "mistral": {"model_type": "mistral"},
    "sharded-tied-bfloat16": {"shard_size": "60KB", "tie_word_embeddings": True, "dtype": torch.bfloat16},
}


def save_mask(folder, model, /, **changes):
    source = Checkpoint(model)
    fields = {"gains": random_gains(source.config), "model": str(model), "fingerprint": source.fingerprint}
    icl.Mask(**fields | changes).save(folder / "mask.safetensors")
    return folder / "mask.safetensors"


def run(*arguments):
    return main(["export", *map(str, arguments)])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module", params=VARIANTS)
def source(request, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("source"), **VARIANTS[request.param])


@pytest.fixture(scope="module")
def masked(source):
    """The masked logits, which lie far from the unmasked ones."""
    reference = load_reference(source)
    logits = reference_logits(reference, PROMPTS, random_gains(Checkpoint(source).config))
    assert distance(logits, reference_logits(reference, PROMPTS)) > 0.5
    return logits


def test_a_checkpoint_gives_the_masked_logits_as_transformers_loads_it(source, masked, tmp_path, capsys):
    before, out = contents(source), tmp_path / "new/out"
    assert run(save_mask(tmp_path, source), "--format", "checkpoint", "--out", out, "--json") == 0
    assert json.loads(capsys.readouterr().out)["files"].keys() == {path.name for path in before}
    assert distance(reference_logits(AutoModelForCausalLM.from_pretrained(out), PROMPTS), masked) < 1e-4
    assert distance(icl.Engine.load(out, "cpu").next_token_logits(PROMPTS), masked) < 1e-3
    assert AutoTokenizer.from_pretrained(out).chat_template == CHATML
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert contents(source) == before


def test_a_narrow_dtype_is_small_and_near(source, masked, tmp_path):
    assert run(save_mask(tmp_path, source), "--dtype", "bfloat16") == 0
    out = tmp_path / "mask-checkpoint"
    tensors = [tensor for shard in out.glob("*.safetensors") for tensor in load_file(shard).values()]
    assert {t.dtype for t in tensors} == {AutoModelForCausalLM.from_pretrained(out).dtype} == {torch.bfloat16}
    assert 1e-4 < distance(reference_logits(load_reference(out), PROMPTS), masked) < 0.2
    if (source / INDEX).exists():
        assert json.loads((out / INDEX).read_text())["metadata"]["total_size"] == sum(
            t.nbytes for t in tensors
        )


def test_an_adapter_gives_the_masked_logits_in_peft(source, masked, tmp_path):
    out = tmp_path / "mask-ia3"
    assert run(save_mask(tmp_path, source), "--format", "ia3") == 0
    adapted = PeftModel.from_pretrained(load_reference(source), out)
    found_alone = AutoPeftModelForCausalLM.from_pretrained(out, dtype=torch.float32).merge_and_unload()
    for model in (adapted.get_base_model(), found_alone):
        assert distance(reference_logits(model, PROMPTS), masked) < 1e-4


@pytest.mark.parametrize("format", export.WRITERS)
@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ("models/source", "source model"),
        ("models/source/child", "source model"),
        ("models/new/../source", "source model"),
        ("link", "source model"),
        ("link/child", "source model"),
        ("models", "not an empty folder"),
        ("mask.safetensors", "not an empty folder"),
        ("hub/models--a--b/snapshots/new", "Hub cache"),
        ("mask.safetensors/child", "cannot write"),
    ],
)
def test_nothing_is_overwritten(tiny, tmp_path, monkeypatch, capsys, format, out, cause):
    source = shutil.copytree(tiny, tmp_path / "models/source")
    (tmp_path / "link").symlink_to(source)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    mask, before = save_mask(tmp_path, source), contents(tmp_path)
    assert run(mask, "--format", format, "--out", tmp_path / out) == 2
    assert cause in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_source_of_links_as_in_the_hub_cache_is_copied_not_linked(tiny, tmp_path, monkeypatch):
    source, out, before = tmp_path / "snapshot", tmp_path / "empty", contents(tiny)
    shutil.copytree(tiny, source, copy_function=lambda file, link: Path(link).symlink_to(file))
    out.mkdir()
    monkeypatch.chdir(out)
    assert run(save_mask(tmp_path, source), "--out", ".") == 0
    assert {path.name for path in Path().iterdir() if not path.is_symlink()} == {p.name for p in before}
    assert contents(tiny) == before


@pytest.mark.parametrize("exists", [False, True])
def test_a_failure_leaves_no_half_export(source, tmp_path, monkeypatch, capsys, exists):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(export, "save_file", fill_the_disk)
    if exists:
        (tmp_path / "mask-checkpoint").mkdir()
    mask, before = save_mask(tmp_path, source), contents(tmp_path)
    assert run(mask) == 2
    assert "No space left" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"fingerprint": "0" * 16}, [], "another model"),
        ({"gains": torch.ones(2, 5)}, ["--format", "ia3"], "its shape is [2, 5]"),
        ({"model": None}, [], "give --model"),
        ({"gains": torch.full((3, 106), 1e7)}, ["--dtype", "float16"], "not finite in torch.float16"),
        ({}, ["--format", "lora"], "checkpoint, ia3"),
        ({}, ["--dtype", "int8"], "dtype must be"),
    ],
)
def test_bad_input_is_refused(tiny, tmp_path, capsys, changes, flags, cause):
    mask = save_mask(tmp_path, tiny, **changes)
    assert run(mask, *flags) == 2
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [mask]


def test_a_mask_is_not_folded_in_twice(tiny, tmp_path, capsys):
    mask = save_mask(tmp_path, tiny)
    assert run(mask) == 0
    assert run(mask, "--model", tmp_path / "mask-checkpoint", "--out", tmp_path / "twice") == 2
    assert "another model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("exists", "step", "then"),
    [
        (True, "weights", "out"),
        (True, "first move", "out"),
        (False, "weights", "out"),
        (False, "weights", "other"),
    ],
)
def test_what_a_kill_leaves_is_cleared_away(tiny, tmp_path, exists, step, then):
    mask = save_mask(tmp_path, tiny)
    if exists:
        (tmp_path / "out").mkdir()
    assert (
        command(["export", mask, "--out", tmp_path / "out"], kill_export_after, step).status
        == -signal.SIGKILL
    )
    assert list(tmp_path.rglob("*.partial"))
    assert run(mask, "--out", tmp_path / then) == 0 and not list(tmp_path.rglob("*.partial"))
    assert {path.name for path in (tmp_path / then).iterdir()} == {path.name for path in tiny.iterdir()}


def test_a_living_export_and_a_users_hidden_folder_are_left_alone(tiny, tmp_path):
    (mine := tmp_path / ".notes.20260102.partial").mkdir()
    (mine / "draft").touch()
    with staged(tmp_path / "busy") as folder:
        (folder / "weights").touch()
        assert run(save_mask(tmp_path, tiny), "--out", tmp_path / "out") == 0
    assert (tmp_path / "busy/weights").exists() and (mine / "draft").exists()
