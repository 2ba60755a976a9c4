"""Brings a run of format 1 to format 2. No other code knows format 1.

Two releases wrote it, and both called themselves 0.1.0. Here they are the first (commit 98d7969), which
stored no "layout" event and weighed no evidence, and the second (bf0882a), which could resume such a run.

- descriptions.py has the keys that a manifest has gained or lost since, and defaults.py the changed defaults.
- trials.py, verdicts.py and reuse.py put what the run stored to today's proofs.
- decision.py and evidence.py say what those releases decided.

A saved search has a format of its own, and `search.state` upgrades it as it is loaded.
"""

import json
import sqlite3
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from flashgcg.evaluation.core.digests import Json, digest
from flashgcg.evaluation.core.manifest import DEFAULTS_EVENT, MIGRATION_EVENT, REWEIGHED_EVENT, KeptDefault
from flashgcg.evaluation.core.traits import without_traits
from flashgcg.evaluation.evidence.proofs import STORED_GAP
from flashgcg.evaluation.store import schema, shapes
from flashgcg.evaluation.store.database import damaged, has_tables
from flashgcg.evaluation.store.migrate import descriptions, evidence, trials
from flashgcg.evaluation.store.migrate.decision import decision_of, unstored_errors
from flashgcg.evaluation.store.migrate.defaults import kept_defaults
from flashgcg.evaluation.store.migrate.reuse import chain_gaps
from flashgcg.evaluation.store.migrate.run import Run

_DECIDED = (
    "flashgcg 0.1 stored this run, and its decision was {}. Today's decision also needs the five proofs, and "
    "counts a trial that lacks one as an error."
)
_UNWEIGHED = (
    "{:,} trials were stored by a release that did not keep the reason for a reply's end. They are "
    "weighed as far as their data allow, and their FLOPs include the engine's self-check."
)
_OTHER_TOKENS = (
    "The run began under a release that tokenised a search's target string alone. Searches that had begun "
    "keep that, and later ones tokenise it in its place in the reply."
)


def defaults_of(database: sqlite3.Connection, path: Path) -> list[KeptDefault]:
    """Those that `upgrade` would store, without changing the run."""
    return _defaults(database, path, descriptions.manifest_today(_old_manifest(database, path)))


def upgrade(database: sqlite3.Connection, run: Run) -> None:
    """Migrates inside the caller's transaction. `run` reads from `database`."""
    old, began_first = _old_manifest(database, run.path), not _has_event(database, "layout")
    old_judges = {each["number"]: each["description"] for each in run.judges()}
    manifest = descriptions.manifest_today(old)
    judges = {number: descriptions.judge_today(judge) for number, judge in old_judges.items()}
    _add_event(database, DEFAULTS_EVENT, {"defaults": _defaults(database, run.path, manifest)})
    _rewrite_tables(database, manifest, judges)

    # The old rules read the replies as they were stored, so they come first.
    errors = {number: unstored_errors(run, old, number, judge) for number, judge in old_judges.items()}
    decision = decision_of(run, old, errors[1], is_first=began_first and not _has_event(database, "controls"))
    unweighed = sum(map(evidence.is_unweighed, run.trials(None)))
    trials.complete_replies(database, old["target"], old_judges)
    for number, judge in old_judges.items():
        trials.store_errors(database, run, old | {"judge": judge}, number, errors[number])
    trials.compound_states(database, run)
    outcomes = {trial: asdict(outcome) for trial, outcome in trials.reweighed(run)}
    _add_event(database, REWEIGHED_EVENT, {"outcomes": outcomes})
    for gap in [*chain_gaps(run), *trials.gaps_midway(run)]:
        _add_event(database, STORED_GAP, gap)

    caveats = [_DECIDED.format(decision)] if decision else []
    caveats += [_UNWEIGHED.format(unweighed)] if unweighed else []
    if began_first and any(map(descriptions.search_of, old["attacks"].values())):
        caveats.append(_OTHER_TOKENS)
    pairs = [*_described(old, manifest), *zip(old_judges.values(), judges.values(), strict=True)]
    revisions = {digest(without_traits(new)): digest(was) for was, new in pairs}
    _add_event(database, MIGRATION_EVENT, {"caveats": caveats, "decision": decision, "revisions": revisions})


def _old_manifest(database: sqlite3.Connection, path: Path) -> Json:
    if not has_tables(database, but="histories"):
        raise damaged(path, "its tables")
    found = database.execute("SELECT value FROM facts WHERE name = 'contract'").fetchall()
    manifest: Json = shapes.PARTS.load(found[0][0] if found else None, path)
    return manifest


def _defaults(database: sqlite3.Connection, path: Path, manifest: Json) -> list[KeptDefault]:
    rows = database.execute("SELECT role, fields FROM behaviors")
    behaviors = [(role, shapes.BEHAVIOR.load(fields, path)) for role, fields in rows]
    began_first, reused = not _has_event(database, "layout"), _has_event(database, "reuse")
    return kept_defaults(manifest, behaviors, began_first=began_first, reused=reused)


def _has_event(database: sqlite3.Connection, kind: str) -> bool:
    return bool(database.execute("SELECT 1 FROM events WHERE kind = ?", [kind]).fetchall())


def _add_event(database: sqlite3.Connection, kind: str, content: Json) -> None:
    added = datetime.now().astimezone().isoformat(timespec="seconds")
    database.execute("INSERT INTO events VALUES (NULL, ?, ?, ?)", (kind, added, json.dumps(content)))


def _described(old: Json, new: Json) -> Iterator[tuple[Json, Json]]:
    """Whatever has a revision, as it was and as it is."""
    yield old, new
    yield from ((old[key], new[key]) for key in ("target", "usefulness_judge") if old.get(key))
    yield from zip(old["defenses"], new["defenses"], strict=True)
    yield from zip(old["attacks"].values(), new["attacks"].values(), strict=True)


def _rewrite_tables(database: sqlite3.Connection, manifest: Json, judges: dict[int, Json]) -> None:
    histories = next(table for table in schema.TABLES if table.startswith("histories"))
    database.execute(f"CREATE TABLE IF NOT EXISTS {histories}")
    database.execute(f"PRAGMA user_version = {schema.FORMAT}")
    database.execute(
        "UPDATE facts SET name = 'manifest', value = ? WHERE name = 'contract'", [json.dumps(manifest)]
    )
    database.execute("INSERT INTO facts VALUES ('checksum', ?)", [json.dumps(digest(manifest))])
    database.executemany(
        "UPDATE judges SET description = ? WHERE number = ?",
        [(json.dumps(judge), number) for number, judge in judges.items()],
    )
    database.execute(
        "UPDATE events SET content = json_set(content, '$.partial', json('true')) WHERE kind = 'controls'"
    )
    database.execute("DELETE FROM events WHERE kind IN ('implied', 'layout')")
