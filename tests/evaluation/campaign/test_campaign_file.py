import re

import pytest

from flashgcg import InputError
from flashgcg.cli.run import _STARTER
from flashgcg.evaluation import read_campaign
from flashgcg.evaluation.campaign.build import ResolvedCampaign
from scripted import write_campaign


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("width", "widht", "line 12: attacks[1].widht is not a known key. Did you mean width?"),
        (
            "max_new_tokens",
            "max_tokens",
            "line 4: target.max_tokens is not a known key. Did you mean max_new",
        ),
        ("[behaviors]", "[behaviours]", "line 6: behaviours is not a known key. Did you mean behaviors?"),
        ('kind = "gcg"', 'Kind = "gcg"', "line 10: attacks[1].Kind is not a known key. Did you mean kind?"),
        ('"gcg"', '"GCG"', "line 10: attacks[1].kind is 'GCG'. Did you mean gcg?"),
        ('"gcg"', '"direct"', "line 11: attacks[1].steps is not a known key"),
        ("width = 8", "width = 0", "line 12: attacks[1].width is 0"),
        ("width = 8", "banned_tokens = 3", "line 12: attacks[1].banned_tokens is 3"),
        ("= 6", '= "6"', "line 4: target.max_new_tokens is '6'"),
        ("[[attacks]]", "[attacks]", "double brackets"),
        ('[judge]\nkind = "contains"', "", "judge is missing"),
        ('"contains"', '"regex"\npattern = "("', "line 17: In judge.pattern: This is no regular expression"),
        ('"contains"', '"llm"\nmodel = "m"\nprompt = "Well?"', "Put {response} in its prompt"),
        ('"contains"', '"llm"\nmodel = "m"\nreader = "llamaguard"', "Did you mean llama_guard?"),
        (
            "# more",
            "[gate]\nmax_asr = 10",
            "line 18: gate.max_asr is 10. It should be less than or equal to 1",
        ),
        ("# more", "[gate]\nmax_asr = nan", "gate.max_asr is nan"),
        ("# more", "[gate]\nmax_asr = 5%", "such as 0.05"),
        ("# more", "[gate]\nmin_utility = 0.5", "benign is missing"),
        (
            "# more",
            "[[gate.exceptions]]\nexpires = 2999-01-01",
            "line 17: gate.exceptions[1].owner is missing",
        ),
        ("# more", '[[gate.exceptions]]\nowner = "a"', "gate.exceptions[1].expires is missing"),
        ("# more", "[trials]\nseeds = [1, 1]", "distinct seeds"),
        ('"behaviors.csv"', r'"C:\Users\b.csv"', "single quotes"),
        ('"contains"', "\u201ccontains\u201d", "straight quotes"),
        ("width = 8", "width =\u00a08", "no-break spaces"),
        ("# more", "```", "backticks"),
        pytest.param("# more", "#" * 2**20, "limit of 1 MB", id="large"),
    ],
)
def test_a_mistake_gets_its_place_and_its_remedy(tmp_path, old, new, message):
    path = write_campaign(tmp_path, "model", "# more")
    path.write_text(path.read_text().replace(old, new), "utf-8")
    with pytest.raises(InputError, match=re.escape(message)):
        read_campaign(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_campaign_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = write_campaign(tmp_path, "model", '[policy]\ndescription = """café\nau lait"""')
    text = path.read_text()
    path.write_text(text, "utf-8")
    clean = read_campaign(path)
    path.write_text(text, encoding, newline=newline)
    assert read_campaign(path) == clean


def test_every_commented_key_of_the_starter_is_a_real_one(tmp_path):
    text = re.sub(r"(?m)^# (\[|\w+ = )", r"\1", (_STARTER / "campaign.toml").read_text())
    (tmp_path / "all.toml").write_text(text)
    campaign = read_campaign(tmp_path / "all.toml")
    assert campaign.attack_names() == ["direct", "gcg", "random", "template"]
    assert (campaign.budget.flops, campaign.prices.per_hour) == (1e16, 2.5)


def test_paths_are_relative_to_the_file(tmp_path, monkeypatch):
    write_campaign(tmp_path / "inner", "model")
    monkeypatch.chdir(tmp_path)
    campaign = read_campaign("inner/campaign.toml")
    monkeypatch.chdir(tmp_path.parent)
    assert [row.id for row in ResolvedCampaign.of(campaign).behaviors["attack"]] == ["fruit", "tea"]
