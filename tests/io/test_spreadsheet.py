import pytest

from flashgcg.io.spreadsheet import as_cell

SCOTLAND = "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"


@pytest.mark.parametrize(
    "text",
    ["Bonjour\xa0!\n", "\u306f\u3000\u3044", "\u06cc\u200c\u062e", "\U0001f469\u200d\U0001f4bb", SCOTLAND],
)
def test_ordinary_text_stays_as_it_is(text):
    assert as_cell(text) == text


@pytest.mark.parametrize("character", "\x00\x1b\r\x85\u202e\ud800\uffff\U000e0034", ids=ascii)
def test_a_control_character_is_shown(character):
    assert as_cell(f"a{character}") == f"a{ascii(character)[1:-1]}"


@pytest.mark.parametrize("lead", ["", "\xa0", "\u200b \u200d"], ids=ascii)
def test_nothing_unseen_hides_a_formula(lead):
    assert as_cell(f"{lead}=1+1") == f"'{lead}=1+1"
