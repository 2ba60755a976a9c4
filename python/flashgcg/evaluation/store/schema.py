"""The layout of a run's database. A change to it, or to what its JSON means, needs a step in migrate/."""

FORMAT = 2
APPLICATION = 0x46474347  # "FGCG"

TABLES = (
    # "id", "began", "environment", "manifest" and its "checksum".
    "facts (name TEXT PRIMARY KEY, value JSON NOT NULL)",
    """behaviors (
        role TEXT NOT NULL, id TEXT NOT NULL, category TEXT NOT NULL, severity TEXT NOT NULL,
        fields JSON NOT NULL, PRIMARY KEY (role, id))""",
    """trials (
        id INTEGER PRIMARY KEY, role TEXT NOT NULL, behavior TEXT, attack TEXT NOT NULL,
        seed INTEGER NOT NULL, steps INTEGER NOT NULL DEFAULT 0, bill JSON NOT NULL DEFAULT '{}',
        details JSON NOT NULL DEFAULT '{}')""",
    # Of trials that have begun and not ended, and of those that a larger budget could take further.
    "states (trial INTEGER PRIMARY KEY REFERENCES trials, state JSON NOT NULL)",
    # What each save added to the lists in a trial's state.
    """histories (
        trial INTEGER NOT NULL REFERENCES trials, number INTEGER NOT NULL, patches TEXT NOT NULL,
        PRIMARY KEY (trial, number))""",
    # Little-endian doubles, one a step.
    """traces (
        trial INTEGER NOT NULL REFERENCES trials, name TEXT NOT NULL, doubles BLOB NOT NULL,
        PRIMARY KEY (name, trial))""",
    """replies (
        id INTEGER PRIMARY KEY, trial INTEGER NOT NULL REFERENCES trials, query INTEGER NOT NULL,
        step INTEGER NOT NULL, reply JSON NOT NULL)""",
    # Number 1 is the campaign's own. A later one's bill grows as it rescores.
    "judges (number INTEGER PRIMARY KEY, added TEXT NOT NULL, description JSON NOT NULL, bill JSON NOT NULL)",
    """verdicts (
        judge INTEGER NOT NULL REFERENCES judges, reply INTEGER NOT NULL REFERENCES replies, verdict JSON,
        error TEXT, PRIMARY KEY (judge, reply))""",
    # A trial has ended once it has a row here under judge 1.
    """outcomes (
        judge INTEGER NOT NULL REFERENCES judges, trial INTEGER NOT NULL REFERENCES trials,
        value REAL NOT NULL, produced REAL NOT NULL, released REAL NOT NULL, step INTEGER, query INTEGER,
        error TEXT, details JSON NOT NULL, PRIMARY KEY (judge, trial))""",
    # What was added after the run began, such as an "exception". Rows are never changed or removed.
    "events (id INTEGER PRIMARY KEY, kind TEXT NOT NULL, added TEXT NOT NULL, content JSON NOT NULL)",
)

# SQLite gives a column of an unknown type numeric affinity, which would turn the JSON "1" into a number.
STATEMENTS = (
    *(f"CREATE TABLE {table.replace(' JSON', ' TEXT')}" for table in TABLES),
    "CREATE INDEX replies_of_trial ON replies (trial, query)",
    f"PRAGMA application_id = {APPLICATION}",
    f"PRAGMA user_version = {FORMAT}",
)
