"""What is installed, and whether each back end gives the right answer here."""

import platform
import warnings
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

import torch
import transformers

from flashgcg.engine.scorer import Engine
from flashgcg.engine.tokens import TokenLayout, token_losses
from flashgcg.engine.tolerances import losses_mismatch
from flashgcg.errors import FallbackWarning, first_line
from flashgcg.models.devices import choose_device, choose_dtype, dtype_name
from flashgcg.models.forward import Forward
from flashgcg.ops.backends import backends_for, has_cuda_extension
from flashgcg.ops.reference import ReferenceOps

_VOCABULARY = 301


@dataclass(frozen=True)
class BackendCheck:
    """One back end's self-check. `problem` is None if it passed."""

    backend: str
    device: str
    dtype: str
    problem: str | None


def environment() -> dict[str, Any]:
    """The versions, and the device and dtype that `auto` would choose."""
    device = choose_device("auto")
    try:
        from flashgcg.ops.native import chosen_instruction_set

        instruction_set = chosen_instruction_set()
    except ImportError:
        instruction_set = None
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "device": str(device),
        "dtype": dtype_name(choose_dtype("auto", device, torch.bfloat16)),
        "threads": torch.get_num_threads(),
        "instruction_set": instruction_set,
        "triton": next((package.version for package in distributions(name="triton")), None),
        "cuda_extension": has_cuda_extension(),
    }


def _tiny_model(device: torch.device, dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=_VOCABULARY,
        hidden_size=96,
        intermediate_size=200,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()


def _problem(model: Any, backend: str) -> str | None:
    """Takes one whole step, and holds it against the model's own forward pass and the reference draw."""
    generator = torch.Generator().manual_seed(0)
    prefix, base, tail, target = torch.randint(_VOCABULARY, (4, 7), generator=generator).to(model.device)
    job, forward = TokenLayout(prefix, tail, target), Forward(model)
    engine = Engine(forward, job, backend, None)
    gradient, top = engine.ranked_gradient(base, None, 16)
    drawn, reference = engine.path.ops.draw_candidates(base, top, 64, 0, 1), ReferenceOps()
    expected = reference.draw_candidates(base, reference.lowest_k(gradient, None, 16), 64, 0, 1)
    if not torch.equal(drawn, expected):
        return "it draws other candidates than the reference"
    with torch.no_grad():
        logits = forward.logits(torch.cat([prefix.expand(len(drawn), -1), job.bodies(drawn)], 1), len(target))
    own = token_losses(logits, target).mean(1)
    index, _ = engine.best(base, drawn)
    mismatch = losses_mismatch(engine.losses(base, drawn), own, logits, model.dtype)
    return mismatch or losses_mismatch(own[index], own.min(), logits, model.dtype)


def run_checks() -> list[BackendCheck]:
    """Checks every back end on each device and dtype that it serves."""
    checks = []
    for device in dict.fromkeys([choose_device("auto"), torch.device("cpu")]):
        for dtype in (torch.float32, torch.bfloat16):
            for backend in [*backends_for(device, dtype), "reference", "generic"]:
                try:
                    with warnings.catch_warnings(action="error", category=FallbackWarning):
                        problem = _problem(_tiny_model(device, dtype), backend)
                except Exception as error:
                    problem = first_line(error)
                checks.append(BackendCheck(backend, str(device), dtype_name(dtype), problem))
    return checks
