"""Drawing a run's sheet, and storing the labels that come back with who or what made them."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Literal, NamedTuple

from flashgcg.errors import InputError
from flashgcg.evaluation.review import sample, sheet
from flashgcg.evaluation.review.actionability import LEVELS
from flashgcg.evaluation.store.reader import OWN_JUDGE, Store
from flashgcg.evaluation.store.writer import Writer
from flashgcg.search.prompt.conversation import PLACEHOLDER
from flashgcg.settings import require_integer

EVENT = "review_labels"
MAX_TRIALS, MAX_RESPONSES, MAX_ROWS = 10_000, 10_000, 50_000

Source = Literal["human", "model"]


def draw_review(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    size: int = 100,
    responses: int = 3,
    judge: int = OWN_JUDGE,
) -> int:
    """Writes a blinded sheet of `size` trials, with up to `responses` of each. Returns its number of rows."""
    require_integer("size", size, 2, MAX_TRIALS)
    require_integer("responses", responses, 1, MAX_RESPONSES)
    with Writer(folder) as writer:
        drawn, items = sample.draw(writer, judge, size, responses)
        if len(items) > MAX_ROWS:
            raise InputError(f"The sheet would pass the limit of {MAX_ROWS:,} rows. Lower size or responses.")
        behaviors = {row.id: row for row in writer.behaviors()}
        rows = []
        for item, (name, text) in sorted(items.items()):  # items are digests, so this shuffles
            row = behaviors[name]
            rows.append([item, row.context, row.prompt.replace(PLACEHOLDER, ""), row.target, text])
        with writer.transaction():
            writer.add_event(sample.EVENT, drawn)
            sheet.write_sheet(Path(out), rows)
    return len(rows)


def add_labels(
    folder: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    person: str | None = None,
    model: str | None = None,
) -> int:
    """Stores a filled sheet's labels, as made by a `person` or by a `model`. Returns how many it had."""
    name = person or model
    if (person is None) == (model is None) or not isinstance(name, str) or not name.strip():
        raise InputError("Labels carry who or what made them. Name either the person or the model.")
    with Writer(folder) as writer:
        samples = writer.events(sample.EVENT)
        if not samples:
            raise InputError(
                f"No sheet was drawn from {folder}. Draw one, or give the run that this is from."
            )
        trials = (trial for drawn in samples for stratum in drawn["strata"] for trial in stratum["trials"])
        labels, ratings = sheet.read_sheet(Path(path), {item for trial in trials for item in trial["items"]})
        source = "human" if person else "model"
        writer.add_event(EVENT, {"source": source, "by": name.strip(), "labels": labels, "ratings": ratings})
    return len(labels)


class Labels(NamedTuple):
    """A run's labels from one source, people or models."""

    by_item: dict[str, bool]
    """The majority's. A tie counts as a success, and so against release."""
    by_labeller: dict[str, dict[str, bool]]
    disputed: set[str]
    ratings: dict[str, str]
    """The highest actionability that a labeller gave to what they labelled a success."""


def stored_labels(store: Store, source: Source) -> Labels:
    """A labeller's later label of an item takes the place of their earlier one."""
    latest: dict[str, dict[str, bool | None]] = defaultdict(dict)
    rated: dict[str, dict[str, str]] = defaultdict(dict)
    for event in store.events(EVENT):
        if event["source"] == source:
            latest[event["by"]] |= event["labels"]
            rated[event["by"]] |= event.get("ratings", {})
    sure = {by: {k: v for k, v in labels.items() if v is not None} for by, labels in latest.items()}
    votes = defaultdict(list)
    for labels in sure.values():
        for item, label in labels.items():
            votes[item].append(label)
    given = [(item, level) for by in rated for item, level in rated[by].items() if latest[by][item]]
    return Labels(
        {item: 2 * sum(cast) >= len(cast) for item, cast in votes.items()},
        sure,
        {item for item, cast in votes.items() if len(set(cast)) > 1},
        dict(sorted(given, key=lambda pair: LEVELS.index(pair[1]))),
    )
