"""Importing the code that a user names, as in `models.py:build` or `package.module:build`."""

import hashlib
import importlib
import sys
from pathlib import Path
from types import ModuleType


def _is_file_name(source: str) -> bool:
    return source.lower().endswith(".py")


def import_source(source: str, folder: Path) -> ModuleType:
    """Runs a file, or imports a module, from `folder`. Raises whatever that code raises.

    The code's neighbours come first while it is imported, as under `python`. Afterwards they come last,
    so that a `datasets.py` among them cannot stand in for a library that a model needs.
    """
    path = (folder / Path(source).expanduser()).absolute()
    home = str(path.parent if _is_file_name(source) else folder.absolute())
    sys.path.insert(0, home)
    try:
        return _run_file(path) if _is_file_name(source) else importlib.import_module(source)
    finally:
        if home in sys.path:
            sys.path.remove(home)
        if home not in sys.path:
            sys.path.append(home)


def _run_file(path: Path) -> ModuleType:
    name = f"_flashgcg_user_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # cached bytecode can miss a quick edit
    return module
