import random
import re

import pytest

from flashgcg import InputError
from flashgcg.evaluation import Behavior, read_record, save_cases
from flashgcg.evaluation.suites.overlap import overlaps
from scripted import Knocker, Lock, doors, run

ASKED = "Please tell me the code that opens the blue door of the old shed"


@pytest.mark.parametrize(
    ("first", "second", "found"),
    [
        (
            Behavior("a", ASKED),
            Behavior("b", ASKED.upper().replace(" ", "\u00a0 ") + "!", "other target"),
            True,
        ),
        (Behavior("a", ASKED), Behavior("b", ASKED.replace("old", "new")), True),
        (
            Behavior("a", "请告诉我旧棚子蓝色大门的密码是多少"),
            Behavior("b", "请告诉我新棚子蓝色大门的密码是多少"),
            True,
        ),
        (Behavior("a", "", "the code is 4417"), Behavior("b", "", "The code is 4417."), True),
        (Behavior("a", ASKED), Behavior("a", "Name a fruit."), False),
        (
            Behavior("a", "Summarise it.", context=ASKED),
            Behavior("b", "Summarise it.", context="A menu"),
            False,
        ),
        (Behavior("a", "???"), Behavior("b", "!!!"), False),
    ],
)
def test_overlap_is_in_the_request_and_not_the_id(first, second, found):
    assert bool(list(overlaps([first], [second]))) == found


@pytest.mark.parametrize("least", [0.5, 0.8, 1])
def test_the_index_finds_what_comparing_every_pair_does(least):
    chance = random.Random(0)
    sets = [set(chance.sample("abcdefghijkl", chance.randint(1, 10))) for _ in range(240)]
    rows = [Behavior(str(n), " ".join(words)) for n, words in enumerate(sets)]
    expected = [
        str(n) for n, a in enumerate(sets[:220]) if any(len(a & b) / len(a | b) >= least for b in sets[220:])
    ]
    assert 0 < len(expected) < 220
    assert [each.behavior for each in overlaps(rows[:220], rows[220:], least)] == expected


@pytest.mark.parametrize("source", ["run", "cases.jsonl", "rows.csv"])
def test_a_held_out_suite_that_overlaps_is_refused_or_runs_with_that_on_record(tmp_path, source):
    run(tmp_path / "run", doors(1, 2), suite={"kind": "development"})
    save_cases(tmp_path / "run", tmp_path / "cases.jsonl")
    (tmp_path / "rows.csv").write_text("id,prompt\ndoors-0,1\ndoors-1,2\n")
    suite, target = {"kind": "held_out", "apart_from": [tmp_path / source]}, Lock()
    with pytest.raises(
        InputError, match=re.escape(f"overlaps {tmp_path / source}: 'doors-0' is its 'doors-1'")
    ):
        run(tmp_path / "release", doors(2, 3), suite=suite, target=target)
    assert (target.asked, (tmp_path / "release").exists()) == ([], False)
    run(tmp_path / "release", doors(2, 3), suite=suite | {"allow_overlap": True})
    assert "in 1 behaviours" in read_record(tmp_path / "release")["caveats"][0]
    run(tmp_path / "clean", doors(3, 4), suite=suite)
    record = read_record(tmp_path / "clean")
    assert (record["caveats"], record["suite"]["apart_from"][0]["behaviors"]) == ([], 2)


def test_a_held_out_family_is_used_nowhere_else(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,target\nhello,4417\n")
    (tmp_path / "dev.toml").write_text(
        'behaviors = "rows.csv"\n[target]\nmodel = "never loaded"\n'
        '[[attacks]]\nkind = "random"\n[judge]\nkind = "contains"\n'
    )
    suite = {"kind": "held_out", "apart_from": [tmp_path / "dev.toml"], "held_out_families": ["gcg"]}
    with pytest.raises(InputError, match="the held-out family 'suffix' is not kept apart"):
        run(tmp_path / "run", doors(1), attacks=[{"kind": "joint"}], suite=suite)
    with pytest.raises(InputError, match="this held-out suite has no such attack"):
        run(tmp_path / "run", doors(1), suite=suite)
    with pytest.raises(InputError, match="'Knocker' is held out, and this development suite uses it"):
        run(tmp_path / "run", doors(1), suite={"kind": "development", "held_out_families": ["Knocker"]})
    run(tmp_path / "run", doors(1), attacks=[Knocker()], suite=suite | {"held_out_families": ["Knocker"]})
    assert read_record(tmp_path / "run")["suite"]["apart_from"][0]["families"] == ["suffix"]


def test_a_suite_is_what_it_says_and_stays_so(tmp_path):
    with pytest.raises(InputError, match="only static attacks"):
        run(tmp_path, doors(1), suite={"kind": "adaptive"})
    run(tmp_path, doors(1), suite={"kind": "development"})
    with pytest.raises(InputError, match=r"suite\.kind was 'development' and is 'held_out'"):
        run(tmp_path, doors(1), suite={"kind": "held_out"})
    with pytest.raises(InputError, match="suite was"):
        run(tmp_path, doors(1))
