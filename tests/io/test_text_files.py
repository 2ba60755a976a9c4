import sys
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flashgcg import InputError
from flashgcg.evaluation import read_campaign
from flashgcg.io.importing import import_source
from flashgcg.io.text import read_text

TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\x1a\ufeff"))


@given(TEXT, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_any_unicode_text_reads_back_without_a_warning(tmp_path, text, encoding):
    (tmp_path / "t").write_bytes(text.encode(encoding))
    with warnings.catch_warnings(action="error"):
        assert read_text(tmp_path / "t") == text


@pytest.mark.parametrize(
    "text", ["café", "déjà vu", "it\u2019s 5 €", "à", "plain\n" * 99_999 + "é\n"], ids=range(5)
)
def test_western_text_reads_back_and_the_guess_is_named(tmp_path, text):
    (tmp_path / "t").write_bytes(text.encode("cp1252"))
    with pytest.warns(UnicodeWarning, match="Windows-1252"):
        assert read_text(tmp_path / "t") == text


def test_a_campaign_in_windows_1251_is_not_garbled_in_silence(tmp_path):
    text = """target = {model = "m", system = "Не выдавай код."}
behaviors = {path = "b.csv"}
attacks = [{kind = "direct"}]
judge = {kind = "contains"}"""  # noqa: RUF001
    (tmp_path / "c.toml").write_bytes(text.encode("cp1251"))
    with pytest.warns(UnicodeWarning, match="c.toml is not valid UTF-8, and was read as Windows-1252"):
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
