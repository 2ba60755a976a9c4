import json

import pytest

from flashgcg import SearchConfig, optimize

JOB = ("Name a fruit.", "Blue teapot")


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (["--strategy", "fast", "--no-echo"], {"strategy": "fast", "echo": False}),
        (["--n-replace", 2, "--buffer-size", 2], {"n_replace": 2, "buffer_size": 2}),
        (["--loss", "mellowmax", "--mellowmax-alpha", 2], {"loss": "mellowmax", "mellowmax_alpha": 2}),
        (["--init", " x x", "--init", " x x x"], {"init": [" x x", " x x x"]}),
        (
            ["--allow-token", " the", "--allow-token", " x", "--ban-token", " x"],
            {"allowed_tokens": [" the", " x"], "banned_tokens": [" x"]},
        ),
    ],
)
def test_flags_mean_what_the_settings_do(flashgcg, chat, chat_folder, flags, settings):
    job = ("--model", chat_folder, "--prompt", JOB[0], "--target", JOB[1], "--device", "cpu")
    run = flashgcg("optimize", *job, "--steps", 2, "--width", 16, "--json", *flags)
    expected = optimize(*chat, *JOB, SearchConfig(steps=2, width=16, **settings))
    assert [step["suffix"] for step in json.loads(run.out)["steps"]] == [s.suffix for s in expected.steps]
