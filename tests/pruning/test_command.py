"""`surefoot prune`, and the files that it reads."""

import errno
import json
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import surefoot
from surefoot.base.errors import InputError
from surefoot.cli.main import run
from surefoot.pruning import datasets, sources
from surefoot.pruning.datasets import Preprocessing

import networks

FACTORY = f"{networks.__file__}:plain"
PIXELS = (networks.images(96) * 32 + 128).byte().permute(0, 2, 3, 1).numpy()
LABELS = networks.classes(networks.images(96)).numpy()
PREPROCESSING = Preprocessing((128 / 255,), (32 / 255,))
FLAGS = f"--mean {128 / 255} --std {32 / 255} --params 50% --search uniform --curve 2".split()


@pytest.fixture
def files():
    safetensors.torch.save_file(networks.trained().state_dict(), "net.safetensors")
    np.savez("data.npz", images=PIXELS, labels=LABELS)
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (folder := Path("images", "ABCD"[label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.PNG", "png")
    Path("images/A/._0.PNG").write_text("Left by macOS.")
    Path("images/notes.txt").write_text("Not an image.")


def command(capsys, *words):
    code = run([*map(str, words), "--json"])
    out, err = capsys.readouterr()
    return json.loads(out) if code == 0 else (code, err)


@pytest.mark.usefixtures("files")
@pytest.mark.charts
def test_a_file_and_a_folder_give_the_same_run_which_resumes_and_reports(capsys, monkeypatch):
    line = ["prune", FACTORY, "--weights", "net.safetensors", *FLAGS]
    first = command(capsys, *line, "--data", "data.npz", "--out", "<b>run")
    second = command(capsys, *line, "--data", "images")
    for key in ("params", "macs", "accuracy_before", "accuracy_after"):
        assert first[key] == second[key]
    assert first["params"] <= 0.5 < 0.8 < first["accuracy_after"]
    assert "<h2>&lt;b&gt;run</h2>" in Path("<b>run/report.html").read_text()
    monkeypatch.chdir("images")
    assert command(capsys, "resume", "../<b>run")["widths"] == first["widths"]
    assert "not a policy" in command(capsys, "evaluate", "../<b>run")[1]


@pytest.mark.usefixtures("files")
def test_flags_win_over_the_config_file(capsys):
    Path("c.toml").write_text('Params = "2k"\nmacs = 0.9\nsearch = "lamp"\ncurve = 0')
    line = ["prune", FACTORY, "--weights", "net.safetensors", "--data", "data.npz", *FLAGS[:4]]
    found = command(capsys, *line, "--config", "c.toml", "--macs", "0.8", "--out", "run")
    config = json.loads(Path("run/run.json").read_text())["config"]
    assert (config["params"], config["macs"], config["search"]) == (2000, 0.8, "lamp")
    assert found["pruned"]["params"] <= 2000


@pytest.mark.slow
@pytest.mark.usefixtures("files")
def test_a_hugging_face_classifier_is_pruned_with_its_own_preprocessing_and_exported(
    capsys, monkeypatch
):
    import transformers

    monkeypatch.setenv("HOME", str(Path.cwd()))
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate("DCBA")))
    transformers.ResNetForImageClassification(config).save_pretrained("hub")
    Path("hub/preprocessor_config.json").write_text(
        '{"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}'
    )
    found = command(capsys, "prune", "~/hub", "--data", "images", *FLAGS[4:], "--out", "run")
    assert found["params"] <= 0.5
    assert list(found["left_alone"]) == ["classifier.1"]
    assert command(capsys, "export", "run", "small.onnx")["max_error"] < 1e-4

    Path("hub/config.json").unlink()
    Path("hub/config.json").symlink_to("unmounted")
    with pytest.raises(InputError, match=r"Cannot read hub/config\.json"):
        sources.load_model("hub", None)


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([f"{networks.__file__}:residual", "--weights", "net.safetensors", *FLAGS], "do not fit"),
        ([FACTORY, "--weights", "data.npz", *FLAGS], "cannot be read as a file of weights"),
        ([FACTORY, "--weights", "absent.pt", *FLAGS], "no file absent.pt"),
        (["net.safetensors", *FLAGS], "does not say how to build"),
        ([FACTORY, *FLAGS[4:]], "say how the model expects them"),
        ([FACTORY, *FLAGS[2:], "--mean", "0", "0"], "hold one number, or 3"),
        ([FACTORY, *FLAGS, "--validation", "absent"], "no file or folder absent"),
        ([FACTORY], "no budget"),
    ],
)
def test_bad_input_exits_2_with_its_cause(capsys, words, message):
    code, said = command(capsys, "prune", "--data", "data.npz", *words)
    assert code == 2
    assert message in said
    assert not Path("runs").exists()


@pytest.mark.usefixtures("files")
def test_the_home_folder_is_expanded_in_every_path(capsys, monkeypatch):
    home = Path.cwd()
    Path("net.py").write_text("from networks import plain")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir("images")
    paths = "--weights ~/net.safetensors --data ~/data.npz --validation ~/images --out ~/run"
    assert command(capsys, "prune", "~/net.py:plain", *paths.split(), *FLAGS)["held_out"] == 96
    sources = json.loads((home / "run/run.json").read_text())["sources"]
    recorded = [sources[name] for name in ("model", "weights", "data", "validation")]
    names = ["net.py:plain", "net.safetensors", "data.npz", "images"]
    assert recorded == [str(home / name) for name in names]

    state = torch.get_rng_state()
    surefoot.resume(home / "run")  # This builds the model again.
    assert torch.equal(state, torch.get_rng_state())


def deny(monkeypatch, method, denied):
    """Make a method of `Path` refuse one path. File modes would not stop root."""
    original = getattr(Path, method)

    def refusing(path, *args, **kwargs):
        if path == Path(denied):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return original(path, *args, **kwargs)

    monkeypatch.setattr(Path, method, refusing)


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("method", "denied"),
    [
        ("open", "net.safetensors"),
        ("open", "data.npz"),
        ("stat", "data.npz"),
        ("iterdir", "images"),
        ("iterdir", "images/B"),
        ("open", f"images/{'ABCD'[LABELS[0]]}/0.PNG"),
    ],
)
def test_what_may_not_be_read_is_named(capsys, monkeypatch, method, denied):
    deny(monkeypatch, method, denied)
    paths = ["--weights", "net.safetensors", "--data", "data.npz", "--validation", "images"]
    code, said = command(capsys, "prune", FACTORY, *paths, *FLAGS)
    assert code == 2
    assert f"Cannot read {denied}: Permission denied." in said


def test_a_result_that_may_not_be_read_is_not_called_damaged(monkeypatch):
    Path("small.safetensors").touch()
    deny(monkeypatch, "open", "small.safetensors")
    with pytest.raises(InputError, match=r"Cannot read small\.safetensors: Permission denied"):
        surefoot.pruning.load("small.safetensors", networks.plain())


@pytest.mark.usefixtures("files")
def test_a_broken_link_to_a_class_folder_is_named():
    Path("images/E").symlink_to("unmounted")
    with pytest.raises(InputError, match="Cannot read images/E: No such file"):
        datasets.class_indices([Path("images")], None)


def test_checkpoints_as_people_save_them_load_but_never_run_code():
    weights = networks.trained().state_dict()
    old = {f"module.{k}": x for k, x in weights.items() if "num_batches" not in k}
    for saved in (weights, {"epoch": 3, "state_dict": old}):
        torch.save(saved, "net.pt")
        loaded = sources.load_model(FACTORY, "net.pt").model
        assert all(map(torch.equal, loaded.parameters(), networks.trained().parameters()))
    torch.save(networks.trained(), "whole.pt")
    with pytest.raises(InputError, match="would run code"):
        sources.load_model(FACTORY, "whole.pt")


@pytest.mark.parametrize(
    "saved",
    [
        {"X": PIXELS.transpose(0, 3, 1, 2), "Y": LABELS.astype(float)},
        {"arr_0": PIXELS.astype(int), "arr_1": np.eye(4)[LABELS]},
        {"inputs": (PIXELS / 255).astype(">f8"), "targets": LABELS[:, None], "index": LABELS},
    ],
)
def test_arrays_as_people_save_them_read_like_clean_ones(saved):
    np.savez("clean.npz", images=PIXELS, labels=LABELS)
    np.savez_compressed("other.npz", **saved)
    clean, other = (
        next(iter(datasets.read_npz(Path(f"{n}.npz"), PREPROCESSING, 0)))
        for n in ("clean", "other")
    )
    torch.testing.assert_close(other[0], clean[0])
    assert other[1].flatten().tolist() == clean[1].tolist()


def test_a_damaged_file_is_read_or_refused_but_never_crashes():
    np.savez_compressed("data.npz", images=PIXELS[:4], labels=LABELS[:4])
    torch.save({"w": torch.ones(3)}, "net.pt")
    rng, refused = random.Random(0), 0
    for name, read in {
        "data.npz": lambda p: datasets.read_npz(p, PREPROCESSING, 0),
        "net.pt": sources.read_weights,
    }.items():
        whole = Path(name).read_bytes()
        for _ in range(300):
            data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
            data[rng.randrange(len(data))] = rng.randrange(256)
            Path("damaged").write_bytes(data)
            try:
                read(Path("damaged"))
            except InputError:
                refused += 1
    assert refused > 300


@pytest.mark.parametrize(
    ("names", "known", "numbers"),
    [
        (["dog", "cat"], None, {"cat": 0, "dog": 1}),
        (["2", "10"], None, {"2": 2, "10": 10}),
        (["Great_Dane"], ["tench, Tinca", "great dane"], {"Great_Dane": 1}),
        (["n01", "n02"], ["a", "b", "c"], {}),
        (["n01", "n02", "n03"], ["crane", "b", "crane"], {"n01": 0, "n02": 1, "n03": 2}),
        (
            ["missile", "projectile"],
            ["missile", "projectile, missile"],
            {"missile": 0, "projectile": 1},
        ),
        (["cardigan", "2"], ["cardigan", "Cardigan, corgi", "crane"], {"cardigan": 0, "2": 2}),
        (["train"], None, {}),
    ],
)
def test_folders_become_classes_only_where_they_can_be(names, known, numbers):
    for name in names:
        Path(name).mkdir()
        Path(name, "a.jpg").touch()
    assert datasets.class_indices([Path()], known) == numbers


def test_a_folder_that_could_be_two_classes_is_refused():
    Path("crane").mkdir()
    Path("crane/a.jpg").touch()
    with pytest.raises(InputError, match="class 0 or 2"):
        datasets.class_indices([Path()], ["crane", "b", "crane"])


def test_images_of_any_size_and_mode_are_scaled_and_a_broken_one_is_named():
    Image.new("P", (30, 20)).save("a.gif")
    Image.fromarray(np.full((9, 40), 0x8000, np.uint16)).save("b.png")
    with pytest.raises(InputError, match="differ in size"):
        list(datasets.read_folder(Path(), PREPROCESSING, {}, 0))
    sized = Preprocessing((0,), (1,), size=8, resize=10)
    ((x, labels),) = datasets.read_folder(Path(), sized, {}, 0)
    assert (x.shape, labels) == ((2, 3, 8, 8), None)
    assert x.unique().tolist() == pytest.approx([0, 128 / 255])
    Path("c.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"c\.jpg cannot be read as an image"):
        list(datasets.read_folder(Path(), sized, {}, 0))
