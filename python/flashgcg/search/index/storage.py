"""An index as a safetensors file. Its metadata has the facts about it, and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from flashgcg.errors import InputError, first_line
from flashgcg.io.files import replacing, writing
from flashgcg.search.index.building import Factors

FORMAT = "1"
_FORMAT_KEY = "flashgcg_token_index"


class Facts(NamedTuple):
    vocabulary: str  # the digest of the tokenizer's
    row_shape: list[int]
    flops: int


def _checksum(factors: Factors, facts: str) -> str:
    digest = hashlib.sha256(facts.encode())
    for tensor in factors:
        digest.update(f"{tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write(path: Path, factors: Factors, facts: Facts) -> None:
    stated = json.dumps(facts._asdict())
    metadata = {_FORMAT_KEY: FORMAT, "facts": stated, "sha256": _checksum(factors, stated)}
    with writing(path), replacing(path) as draft:
        try:
            draft.touch()
            usual = draft.stat().st_mode  # safetensors would let only its owner read it
            save_file(factors._asdict(), draft, metadata)
            draft.chmod(usual)
        except SafetensorError as error:
            raise OSError(first_line(error)) from error


def read(path: Path) -> tuple[Factors, Facts]:
    def damaged(cause: str) -> InputError:
        return InputError(f"{path} is damaged, or is no token index: {cause}. Build the index again.")

    try:
        path.open("rb").close()  # safetensors gives a folder or a missing file no useful message
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _FORMAT_KEY not in metadata:
                raise InputError(f"{path} is no token index. Give a file that TokenIndex.save wrote.")
            if metadata[_FORMAT_KEY] != FORMAT:
                raise InputError(
                    f"{path} is a token index of format {metadata[_FORMAT_KEY]!r:.20}, not {FORMAT}. "
                    "Upgrade flashgcg, or build the index again."
                )
            # Copies, which a later change to the file cannot reach.
            factors = Factors(*(file.get_tensor(name).clone() for name in Factors._fields))
    except SafetensorError as error:
        raise damaged(first_line(error)) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    if _checksum(factors, metadata.get("facts", "")) != metadata.get("sha256"):
        raise damaged("its checksum does not match")
    return factors, Facts(**json.loads(metadata["facts"]))
