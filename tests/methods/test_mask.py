import json
import shutil
import struct
from dataclasses import replace

import pytest
import torch
from checkpoints import make_checkpoint
from oracle import random_gains
from speakers import top_gains

import icl_engine as icl
from icl_engine.errors import MaskError, StorageError

GAINS = [[1.0, 1.5, 1.0], [0.25, 1.0, -2.0]]
ABOUT = {"model": "some/modèle", "method": "final-word", "p": 0.25, "alpha": 1.5, "fingerprint": "00ff"}


def version_1(values=(1.0, 1.5, 1.0, 0.25, 1.0, -2.0), name="gains", **changes):
    """The bytes of a released format: this must load for ever."""
    metadata = {"format": "icl-engine-mask", "format_version": "1", **ABOUT, "p": "0.25", "alpha": "1.5"}
    tensor = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}
    header = json.dumps({"__metadata__": metadata | changes, name: tensor}).encode()
    return struct.pack("<Q", len(header)) + header + struct.pack("<6f", *values)


def parts(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def test_the_top_is_over_all_layers_and_ties_go_to_the_lower_index():
    scores = torch.tensor([[0.0, 5.0, -0.0, -9.0], [7.0, 0.0, 6.0, 0.0]])
    assert icl.Mask.top(scores, 0.25, 2).gains.tolist() == [[1, 1, 1, 1], [2, 1, 2, 1]]
    assert icl.Mask.top(scores, 0.6, 2).gains.tolist() == [[2, 2, 2, 1], [2, 1, 2, 1]]


@pytest.mark.parametrize("p", [0, 0.001, 0.05, 0.15, 0.25, 0.35, 0.5, 1])
def test_the_top_rule(p):
    scores = torch.randint(-5, 5, (7, 1001), generator=torch.Generator().manual_seed(0)).float()
    mask = icl.Mask.top(scores, p, 1.7)
    assert mask.gains.equal(top_gains(scores, p, 1.7)) and (mask.p, mask.alpha) == (p, 1.7)


def test_a_mask_keeps_its_own_float32_copy():
    gains = torch.ones(2, 3)
    mask = icl.Mask(gains)
    gains += 1
    assert (mask.gains == 1).all()
    assert icl.Mask(gains.double().numpy()).gains.dtype == icl.Mask([[1, 2]]).gains.dtype == torch.float32


def test_a_version_1_file_loads_and_is_what_is_saved(tmp_path):
    path = tmp_path / "mask.safetensors"
    path.write_bytes(version_1())
    mask = icl.Mask.load(path)
    assert mask.gains.tolist() == GAINS and {name: getattr(mask, name) for name in ABOUT} == ABOUT
    icl.Mask(GAINS, **ABOUT).save(path)
    assert parts(path.read_bytes()) == parts(version_1())
    assert mask.gains.tolist() == GAINS and list(tmp_path.iterdir()) == [path]


def test_a_bare_mask_comes_back_bare(tmp_path):
    icl.Mask(torch.tensor(GAINS).T).save(path := str(tmp_path / "new" / "mask"))
    mask = icl.Mask.load(path)
    assert mask.gains.T.tolist() == GAINS and {getattr(mask, name) for name in ABOUT} == {None}


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "cannot read"),
        (b"not a mask at all", "cannot read"),
        (version_1()[:-3], "cannot read"),
        (version_1(name="weights"), "gains"),
        (version_1(format="pt"), "not an icl-engine mask"),
        (version_1(format_version="2"), "version 2; upgrade"),
        (version_1(p="a quarter"), "cannot read"),
        (version_1(alpha="[1]"), "cannot read"),
        (version_1([1, 1, 1, 1, float("nan"), 1]), "NaN.*layer 1, neuron 1"),
        (None, "No such file"),
    ],
    ids=range(10),
)
def test_damaged_files(tmp_path, content, named):
    if content is not None:
        (tmp_path / "damaged").write_bytes(content)
    with pytest.raises(MaskError, match=named) as caught:
        icl.Mask.load(tmp_path / "damaged")
    assert "damaged" in str(caught.value)


@pytest.mark.parametrize(
    "values", [[1.0], [[]], [[1.0], [1.0, 2.0]], "ones", None, [[float("inf")]], [[1e39]]]
)
def test_bad_gains_and_scores(values):
    with pytest.raises(MaskError, match="gains"):
        icl.Mask(values)
    with pytest.raises(MaskError, match="scores"):
        icl.Mask.top(values)


@pytest.mark.parametrize(
    "given", [{"p": 25}, {"p": -0.1}, {"p": float("nan")}, {"p": None}, {"alpha": "2"}, {"alpha": 1e39}]
)
def test_bad_cells(given):
    with pytest.raises(MaskError, match=f"^{next(iter(given))} "):
        icl.Mask.top(GAINS, **given)


def test_a_nan_put_in_later_is_neither_used_nor_saved(tiny_engine, tmp_path):
    mask = icl.Mask(random_gains(tiny_engine.config))
    mask.save(path := tmp_path / "mask")
    mask.gains[1, 2] = torch.nan
    for use in (lambda: mask.save(path), lambda: tiny_engine.generate([[5]], mask=mask)):
        with pytest.raises(MaskError, match="NaN"):
            use()
    assert icl.Mask.load(path).gains.isfinite().all()


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "mask").write_bytes(version_1())

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(StorageError, match="No space left"):
        icl.Mask([[3.0]]).save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == version_1()


def test_another_models_mask_is_refused(tiny, tiny_engine, tmp_path):
    mask = icl.Mask(torch.ones(3, 106), model="first", fingerprint=tiny_engine.checkpoint.fingerprint)
    expected = tiny_engine.next_token_logits([[5]], mask)
    for same in (
        shutil.copytree(tiny, tmp_path / "moved"),
        make_checkpoint(tmp_path / "cut", shard_size="60KB"),
    ):
        assert icl.Engine.load(same, "cpu").next_token_logits([[5]], mask).allclose(expected)
    other = icl.Engine.load(make_checkpoint(tmp_path / "other", seed=1), "cpu")
    with pytest.raises(MaskError, match=r"another model \(first\)"):
        other.generate([[5]], mask=mask)
    with pytest.raises(MaskError, match=r"first.*\[2, 3\].*\[3, 106\]"):
        tiny_engine.generate([[5]], mask=replace(mask, gains=GAINS))
    assert other.generate([[5]], 2, icl.Mask(mask.gains)) == other.generate([[5]], 2)


def test_equal_masks_have_equal_bytes():
    assert len({icl.Mask(GAINS, **ABOUT).to_bytes() for _ in range(20)}) == 1


def scores_of_one_layer():
    scores = torch.zeros(6, 100)
    scores[4] = torch.arange(1, 101)
    return scores


def test_a_cut_in_a_large_tie_warns():
    with pytest.warns(UserWarning, match="tie of 500 neurons that score 0: 50 of the mask's 150"):
        icl.Mask.top(scores_of_one_layer(), 0.25, 2)


@pytest.mark.filterwarnings("error")
def test_layers_restrict_the_top():
    scores = scores_of_one_layer()
    assert (icl.Mask.top(scores, 0.25, 2, layers=[4]).gains > 1).equal(scores > 75)
    assert (icl.Mask.top(-scores, 0.25, 2, layers=4).gains > 1).sum(1).tolist() == [0, 0, 0, 0, 25, 0]
    assert (icl.Mask.top(scores, 1, 2, layers=range(3, 5)).gains > 1).sum(1).tolist() == [
        0,
        0,
        0,
        100,
        100,
        0,
    ]
    assert (icl.Mask.top(scores, 0.1, 2).gains > 1).equal(scores > 40)


@pytest.mark.parametrize("layers", [[], [6], -1, [1.5], "4", True])
def test_bad_layers_are_refused(layers):
    with pytest.raises(MaskError, match="from 0 to 5"):
        icl.Mask.top(scores_of_one_layer(), layers=layers)


def test_overlap_beside_chance():
    first, second = icl.Mask([[2, 2, 1, 1], [1, 1, 1, 0.5]]), icl.Mask([[1, 3, 1.5, 1], [2, 1, 1, 0.5]])
    assert first.overlap(second) == (1, 2 * 3 / 8, 2 * 2 / 4, 2, 3)
    assert first.overlap(second, p=0.25) == (1, 2 * 2 / 8, 2 * 1 / 4, 2, 2)
    assert first.overlap(first, p=1).shared == 2
    with pytest.raises(icl.Error, match="one shape"):
        first.overlap(icl.Mask([[1.0]]))
