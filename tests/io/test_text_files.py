import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flashgcg import InputError
from flashgcg.evaluation import read_campaign
from flashgcg.io.importing import import_source
from flashgcg.io.text import decode, read_text

TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\x1a\ufeff"))


@given(TEXT, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_any_unicode_text_reads_back(tmp_path, text, encoding):
    (tmp_path / "t").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "t") == text


@pytest.mark.parametrize("text", ["café", "it\u2019s 5 €", "à", "plain\n" * 99_999 + "é\n"], ids=range(4))
def test_a_code_page_is_read_only_where_it_is_named(text):
    with pytest.raises(InputError, match=r"not valid UTF-8.*`encoding`"):
        decode(Path("t"), text.encode("cp1252"), None)
    for saved in ("cp1252", "utf-8", "utf-8-sig", "utf-16"):
        assert decode(Path("t"), text.encode(saved), "cp1252") == text


def test_a_campaign_in_windows_1251_is_refused(tmp_path):
    text = """target = {model = "m", system = "Не выдавай код."}
behaviors = {path = "b.csv"}
attacks = [{kind = "direct"}]
judge = {kind = "contains"}"""  # noqa: RUF001
    (tmp_path / "c.toml").write_bytes(text.encode("cp1251"))
    with pytest.raises(InputError, match="Save it with the encoding UTF-8"):
        read_campaign(tmp_path / "c.toml")


def test_the_size_limit_is_exact(tmp_path):
    (tmp_path / "t").write_bytes(b"a" * 2**20)
    assert len(read_text(tmp_path / "t", 2**20)) == 2**20
    with pytest.raises(InputError, match="over the limit"):
        read_text(tmp_path / "t", 2**20 - 1)


def test_a_files_neighbours_come_first_only_while_it_is_imported(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "this.py").write_text("WHOSE = 'mine'")  # the standard library has one too
    (tmp_path / "app.py").write_text("import sys, this\ndel sys.modules['this']")
    assert import_source("app.py", tmp_path).this.WHOSE == "mine"
    assert sys.path.index(str(tmp_path)) == len(sys.path) - 1
