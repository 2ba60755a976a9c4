"""`flashgcg mixture`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

FACTORY = """
import torch
from torch import nn
from flashgcg.mixtures import Mixture

def members():
    print("chatter")
    torch.manual_seed(0)
    return [nn.Sequential(nn.Conv2d(3, 4, 5), nn.BatchNorm2d(4), nn.Flatten()).eval() for _ in range(2)]

def weighted():
    return Mixture(members(), [3, 1])

def half_stuck():
    first, second = (member.train() for member in members())
    return [first, lambda x: second(x)]

def broken():
    raise KeyError("checkpoint")
"""
QUICK = ("--eps", "4/255", "--steps", 2, "--attacks", "lattice-climber")


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Images as cameras store them, labelled by the first member."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_models.py").write_text(FACTORY)
    exec(FACTORY, scope := {})
    members, pixels = (
        scope["members"](),
        np.random.default_rng(0).integers(256, size=(30, 5, 5, 3), dtype="u1"),
    )
    x = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    y = members[0](x).argmax(1).numpy()
    np.savez("data.npz", x=pixels, y=y)
    return members, pixels, x, y


@pytest.fixture
def outcome(flashgcg):
    def evaluate(*arguments, data="data.npz"):
        run = flashgcg("mixture", "evaluate", *arguments, "--data", data, *QUICK, "--json")
        assert run.status == 0, run.err
        report = json.loads(run.out)
        return report["clean"], report["worst_case"]["accuracy"]

    return evaluate


def test_the_table_and_the_saved_examples_agree_with_the_members(flashgcg, job):
    members, _, x, y = job
    arguments = ("my_models.py:weighted", "--data", "data.npz", *QUICK[:4], "--save", "worst.npz")
    run = flashgcg("mixture", "evaluate", *arguments)
    with np.load("worst.npz") as saved:
        adversarial = torch.from_numpy(saved["x"])
    assert 0 < (adversarial - x).abs().max() < 4.001 / 255
    rows = {line[:16].strip(): line[16:] for line in run.out.splitlines()}
    for name, inputs in (("clean", x), ("worst case", adversarial)):
        right = [(member(inputs).argmax(1).numpy() == y).mean() for member in members]
        assert float(rows[name].split("%")[0]) == pytest.approx(75 * right[0] + 25 * right[1], abs=0.051)
    assert all("FLOP" in rows[name] for name in ("eol-pgd", "loe-pgd", "arc", "lattice-climber"))
    assert "divided by 255, channels moved first" in run.out
    assert "arc  100%" in run.err
    assert "exists already" in flashgcg("mixture", "evaluate", *arguments).err


def test_one_members_interval_is_clopper_pearson(outcome, job):
    clean, _ = outcome("my_models:members", "--weights", "0,1")
    interval = binomtest(round(30 * clean["accuracy"]), 30).proportion_ci()
    assert (clean["low"], clean["high"]) == pytest.approx(tuple(interval))


def test_a_factory_may_be_saved_as_windows_saves_it(outcome, job):
    Path("My Models (2).PY").write_text(FACTORY, encoding="utf-8-sig", newline="\r\n")
    assert outcome("My Models (2).PY:members") == outcome("my_models.py:members")


def test_exported_members_give_the_factorys_result(flashgcg, outcome, job):
    members, _, x, _ = job
    for index, member in enumerate(members):
        program = torch.export.export(member, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        torch.export.save(program, f"{index}.pt2")
    assert outcome("0.pt2", "1.pt2", "--weights", "3/4, 1/4", "--batch-size", 29) == outcome(
        "my_models.py:weighted"
    )
    torch.export.save(torch.export.export(members[0], (x,)), "fixed.pt2")
    assert "dynamic_shapes" in flashgcg("mixture", "evaluate", "fixed.pt2", "--data", "data.npz", *QUICK).err


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_members_give_the_factorys_result(flashgcg, outcome, job):
    members, _, x, _ = job
    torch.jit.save(torch.jit.trace(members[0], x), "traced.pt")
    torch.jit.save(torch.jit.script(members[1].train()), "scripted.pth")
    assert outcome("traced.pt", "scripted.pth") == outcome("my_models.py:members")
    torch.save(members[0].state_dict(), "checkpoint.pt")
    run = flashgcg("mixture", "evaluate", "checkpoint.pt", "--data", "data.npz", *QUICK)
    assert run.status == 2
    assert "FILE.py:FUNCTION" in run.err


def test_a_member_stuck_in_training_mode_is_pointed_out(flashgcg, job):
    run = flashgcg("mixture", "evaluate", "my_models.py:half_stuck", "--data", "data.npz", *QUICK)
    assert "Member 1 gives the same example different logits" in run.err
    assert "Member 0" not in run.err


def test_data_reads_alike_however_it_was_saved(outcome, job):
    _, pixels, x, y = job
    np.savez("positional.npz", x.double().numpy(), y.astype(float))
    np.savez_compressed("keras.npz", x_test=pixels, y_test=y[:, None].astype("u1"), x_train=pixels[:2])
    np.savez("odd.npz", X=np.asfortranarray(pixels / 255).astype(">f4"), Y=np.eye(4)[y], notes=np.array([{}]))
    expected = outcome("my_models.py:members")
    for name in ("positional.npz", "keras.npz", "odd.npz"):
        assert outcome("my_models.py:members", data=name) == expected


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("my_models.py:members --data pickled.npz", "not an .npz file of numbers"),
        ("my_models.py:members --data cut.npz", "not an .npz file"),
        ("my_models.py:members --data my_models.py", "not an .npz file"),
        ("my_models.py:members --data missing.npz", "Cannot read"),
        ("my_models.py:members --data names.npz", "Name them x and y"),
        ("my_models.py:members --data words.npz", "plain numbers"),
        ("my_models.py:members --data short.npz", "one class number for each"),
        ("my_models.py:members --data labels.npz", "out of range for 4 classes"),
        ("my_models.py:members --as-stored", "outside the bounds"),
        ("my_models.py:members --weights 1,-1", "negative"),
        ("my_models.py:members --weights 1,2,3", "one weight for each"),
        ("my_models.py:members --eps 0,01", "Write it like 0.01"),
        ("my_models.py:members --attacks fgsm", "lattice-climber"),
        ("my_models.py:members --alpha 5", "--alpha"),
        ("my_models.py:weighted my_models.py:members", "weights of its own"),
        ("my_models.py:broken", "KeyError"),
        ("my_models.py:absent", "no attribute 'absent'"),
        ("model.onnx", "FILE.py:FUNCTION"),
        ("model.pt", "Cannot read"),
        ("model.pt2", "torch.export.save"),
        ("arrays.pt2", "not an exported program"),
        ("my_models.py:members --average votes", "probabilities"),
    ],
)
def test_bad_input_exits_2(flashgcg, job, caplog, arguments, message):
    _, pixels, _, y = job
    labels = {"pickled": np.array([Marker()]), "words": y.astype(str), "short": y[:3], "labels": y + 4}
    for name, values in labels.items():
        np.savez(name, x=pixels, y=values)
    np.savez("names", pictures=pixels, y=y)
    Path("arrays.pt2").write_bytes(Path("data.npz").read_bytes())
    Path("cut.npz").write_bytes(Path("data.npz").read_bytes()[:500])
    run = flashgcg("mixture", "evaluate", "--data", "data.npz", *QUICK, *arguments.split())
    assert (run.status, run.out) == (2, "")
    assert message in run.err
    assert "Traceback" not in run.err + caplog.text
    assert not Path("unpickled").exists()


def test_an_array_past_the_limit_is_refused(flashgcg, job, monkeypatch):
    monkeypatch.setattr("flashgcg.io.arrays.MAX_BYTES", 1000)
    assert (
        "over the limit"
        in flashgcg("mixture", "evaluate", "my_models.py:members", "--data", "data.npz", *QUICK).err
    )


def test_an_interrupt_shows_the_attacks_that_finished(flashgcg, job, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("flashgcg.mixtures.ARC._search", interrupt)
    run = flashgcg("mixture", "evaluate", "my_models.py:members", "--data", "data.npz", *QUICK[:4], "--json")
    assert (run.status, list(json.loads(run.out)["attacks"])) == (130, ["eol-pgd", "loe-pgd"])


def test_the_lattice_as_a_table_and_a_picture(flashgcg, job):
    np.savez("planes", w=[[1, 0], [-1, 0], [0, 1]], b=[-0.5] * 3, weights=[5, 3, 2])
    np.savez("points", x=[[9, 9], [0, 0]], y=[0, 0])
    arguments = "mixture lattice planes.npz --data points.npz --eps 1 --bounds none --example 1 --plot l.svg"
    run = flashgcg(*arguments.split())
    assert run.out.splitlines()[0].endswith(": 6")
    assert [line.split() for line in run.out.splitlines()[2:]] == [
        ["{0,", "2}", "0.700", "optimum"],
        ["{1,", "2}", "0.500"],
    ]
    assert "{1, 2}" in Path("l.svg").read_text()
