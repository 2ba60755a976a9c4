"""Made the runs in this folder, with the code of commit 98d7969. Do not remake them with later code.

Each `NAME.toml` has a run that was cut off in the middle of a search or conversation. `expected.json` has
the record of that run as it stands, and the trials of the same campaign run to its end.
"""

import contextlib
import csv
import json
import tempfile
from pathlib import Path

from flashgcg import evaluation
from tiny import tiny_model, tiny_tokenizer

HERE = Path(__file__).parent
# The save after which each run is cut off.
CUTS = {"gcg": 4, "fast": 4, "joint": 3, "mixture": 4, "lattice": 5, "multi_turn": 5, "defended": 4}


def cut_off(campaign, folder, saves):
    seen = []

    def count(progress):
        seen.append(progress)
        if len(seen) >= saves and progress.step > 0 and not progress.outcome:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        evaluation.run_campaign(campaign, folder, on_progress=count)


def trials(folder, **options):
    return [*evaluation.read_trials(folder, reveal=True, **options)]


def review(folder, sheet):
    """The labeller disagrees with the judge on the first response."""
    evaluation.draw_review(folder, sheet, size=4)
    header, *rows = csv.reader(sheet.open(encoding="utf-8-sig"))
    for number, row in enumerate(rows):
        row[5] = "yes" if (row[3] in row[4]) != (number == 0) else "no"
    with sheet.open("w") as file:
        csv.writer(file).writerows([header, *rows])
    evaluation.add_labels(folder, sheet, model="scripted")


def main(scratch):
    tokenizer, expected = tiny_tokenizer(), {}
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny_model("llama-one-layer", vocab_size=len(tokenizer), tie_word_embeddings=False, **shape)
    # Strong values and even attention: every token moves the loss, so that rounding changes no choice.
    for name, parameter in model.named_parameters():
        parameter.data *= 1 if "q_proj" in name or "k_proj" in name or "norm" in name else 4
    # The campaigns have a small topk for the same reason: gradients further down lie close together.
    model.save_pretrained(HERE / "model")
    tokenizer.save_pretrained(HERE / "model")
    for name, saves in CUTS.items():
        campaign = evaluation.read_campaign(HERE / f"{name}.toml")
        cut_off(campaign, HERE / name, saves)
        evaluation.run_campaign(campaign, scratch / name)
        expected[name] = {
            "record": evaluation.read_record(HERE / name),
            "trials": trials(scratch / name) + trials(scratch / name, benign=True),
        }
    folder = HERE / "reviewed"
    evaluation.run_campaign(evaluation.read_campaign(HERE / "gcg.toml"), folder)
    review(folder, scratch / "sheet.csv")
    evaluation.rescore(folder, {"kind": "regex", "pattern": "[a-e]"})
    evaluation.save_cases(folder, HERE / "cases.jsonl")
    replayed = evaluation.replay(evaluation.read_campaign(HERE / "defended.toml"), HERE / "cases.jsonl")
    expected["reviewed"] = {
        "records": [evaluation.read_record(folder, judge=judge, reveal=judge == 2) for judge in (1, 2)],
        "trials": [trials(folder, judge=judge) for judge in (1, 2)],
        "replayed": replayed["cases"],
    }
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in expected.items())
    (HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for lock in HERE.glob("*/writer.lock"):
        lock.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
