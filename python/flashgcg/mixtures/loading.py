"""Loading a user's mixture and examples from files."""

import logging
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export.passes import move_to_device_pass

from flashgcg.errors import InputError, SearchWarning, first_line
from flashgcg.io.arrays import has_channels_last, read_arrays, read_examples
from flashgcg.io.importing import import_source
from flashgcg.mixtures import Mixture
from flashgcg.mixtures.ball import widest
from flashgcg.mixtures.checks import Bounds, require_within
from flashgcg.mixtures.mixture import hyperplanes, in_mode, member_logits

_ROUNDING = 0.03  # of the largest logit: a few of bfloat16's last places


def _from_factory(source: str) -> Any:
    module, _, function = source.rpartition(":")
    if not module or not function.isidentifier():
        raise InputError(
            f"{source} is not a kind of model that can be loaded. Give FILE.py:FUNCTION, MODULE:FUNCTION, "
            "a .pt2 from torch.export.save, a .pt from torch.jit.save, or an .npz of linear members."
        )
    try:
        return getattr(import_source(module, Path.cwd()), function)()
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{source} failed with {type(error).__name__}: {first_line(error)}. "
            "Name a function that takes no arguments and returns a Mixture or a list of models."
        ) from error


def _from_export(path: Path, device: torch.device) -> torch.nn.Module:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is missing or not an exported program. Write it with torch.export.save.")
    log = logging.getLogger("torch.export")
    was_disabled, log.disabled = log.disabled, True  # it logs a traceback, and its error only points to that
    try:
        with path.open("rb") as file:
            program = move_to_device_pass(torch.export.load(file), device)
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or not an exported program that torch {torch.__version__} can load. "
            "Write it again with torch.export.save."
        ) from error
    finally:
        log.disabled = was_disabled
    names = program.graph_signature.user_inputs
    shapes = [
        getattr(node.meta.get("val"), "shape", ()) for node in program.graph.nodes if node.name in names
    ]
    if len(shapes) != 1 or not shapes[0] or isinstance(shapes[0][0], int):
        raise InputError(
            f"{path} does not take one batch of any size. Export it from a batch of two or more, "
            "with dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)."
        )
    return program.module()


def _from_script(path: Path, device: torch.device) -> torch.nn.Module:
    try:
        with path.open("rb") as file:
            module: torch.nn.Module = torch.jit.load(file, map_location=device)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole TorchScript model. If it is a checkpoint from torch.save, "
            "load it in a function that returns the models, and give FILE.py:FUNCTION."
        ) from error
    return module


_MODEL_FILES = {".pt2": _from_export, ".pt": _from_script, ".pth": _from_script}


def _from_planes(path: Path) -> Mixture:
    w, b = (array.astype(np.float64) for array in read_arrays(path, ("w", "b")))
    weights = read_arrays(path, ("weights",), ())
    return Mixture.linear(w, b, weights[0].astype(np.float64) if weights else None)


def load_mixture(sources: Sequence[str], weights: Sequence[float] | None, device: torch.device) -> Mixture:
    """Factories and exported models run code, so only what `sources` names is loaded."""
    members: list[Any] = []
    for source in sources:
        suffix = Path(source).suffix.lower()
        if suffix in _MODEL_FILES:
            members.append(_MODEL_FILES[suffix](Path(source), device))
            continue
        made = _from_planes(Path(source)) if suffix == ".npz" else _from_factory(source)
        if isinstance(made, Mixture):
            if weights is None and len(sources) > 1:
                raise InputError(
                    f"{source} has weights of its own. Give it alone, or give --weights for all."
                )
            weights = made.weights.tolist() if weights is None else weights
            made = made.members
        members += made if isinstance(made, list | tuple | torch.nn.ModuleList) else [made]
    return Mixture(members, weights).to(device)


@dataclass(frozen=True)
class Examples:
    """Inputs and labels, ready for a mixture."""

    x: Tensor
    y: Tensor
    conversions: list[str]
    """How `x` differs from what the file holds."""


def load_examples(
    path: Path, mixture: Mixture, rows: slice, bounds: Bounds, as_stored: bool, device: torch.device
) -> Examples:
    """Unless `as_stored`, bytes are scaled to [0, 1] and channels are moved first."""
    x, y = (array[rows] for array in read_examples(path))
    if not len(x):
        raise InputError(f"{path} has no example {rows.start}. Count them from 0.")
    linear, conversions = hyperplanes(mixture) is not None, []
    dtypes = [each.dtype for each in mixture.parameters() if each.is_floating_point()]
    dtype = widest(device) if linear else next(iter(dtypes), torch.float32)
    inputs = torch.from_numpy(x.astype(np.float64 if dtype == torch.float64 else np.float32))
    if x.dtype == np.uint8 and x.max() > 1 and bounds == (0, 1) and not as_stored:
        inputs /= 255
        conversions.append("divided by 255")
    if has_channels_last(x) and not (as_stored or linear):
        inputs = inputs.permute(0, 3, 1, 2)
        conversions.append("channels moved first")
    inputs = inputs.to(device, dtype)
    require_within(inputs, bounds)
    return Examples(inputs, torch.from_numpy(y), conversions)


@torch.no_grad()
def warn_of_unsteady_members(mixture: Mixture, x: Tensor) -> None:
    """No call can put a model in eval mode once it was exported or traced in training mode."""
    with in_mode(mixture, training=False):
        for index in range(len(mixture.members)):
            few, more = (member_logits(mixture, index, x[:count])[:2].float() for count in (2, 8))
            if (few - more).abs().max() > _ROUNDING * few.abs().max():
                warnings.warn(
                    f"Member {index} gives the same example different logits from batch to batch, so the "
                    "figures are unreliable. Call eval() on the model before you export or wrap it.",
                    SearchWarning,
                    stacklevel=2,
                )
