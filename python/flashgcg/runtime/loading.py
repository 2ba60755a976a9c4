"""Loading a checkpoint: first the light files, to check the input against, then the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from flashgcg.engine.forward import require_causal_config
from flashgcg.engine.memory import is_out_of_memory
from flashgcg.errors import InputError, first_line
from flashgcg.runtime.devices import choose_device, choose_dtype


class Checkpoint:
    """A model's name on the Hugging Face Hub, or its folder."""

    def __init__(self, name: str, revision: str | None = None, trust_remote_code: bool = False) -> None:
        if not name.strip():
            raise InputError("The model's name is empty. Give a Hugging Face name or a folder.")
        path = Path(name).expanduser()
        if name.startswith(("/", ".", "~")) or path.exists():
            if not (path / "config.json").is_file():
                raise InputError(f"There is no config.json in {name}. Give a folder made by save_pretrained.")
            name = str(path)
        self.name = name
        # Always a bool: left unset, transformers asks at the terminal.
        self._options: dict[str, Any] = {"revision": revision, "trust_remote_code": bool(trust_remote_code)}
        with self._reading("configuration"):
            self.config = AutoConfig.from_pretrained(name, **self._options)
        require_causal_config(self.config)
        own_code = "AutoModelForCausalLM" in (getattr(self.config, "auto_map", None) or {})
        if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not own_code:
            raise InputError(
                f"{name} is a {self.config.model_type} model, not a causal language model. "
                "Use a decoder-only model."
            )

    def tokenizer(self) -> Any:
        with self._reading("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self.name, **self._options)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers makes of no files
            raise InputError(f"{self.name} has no tokenizer files. Save the tokenizer beside the model.")
        return tokenizer

    def model(self, device_name: str = "auto", dtype_name: str = "auto") -> Any:
        device = choose_device(device_name)
        dtype = choose_dtype(dtype_name, device, self.config.dtype)
        placement: dict[str, Any] = {}
        quantised = getattr(self.config, "quantization_config", None) is not None  # cannot be moved later
        if (device.type == "cuda" or quantised) and find_spec("accelerate"):
            spread = device_name == "auto" and torch.cuda.device_count() > 1 and not self._fits(device, dtype)
            placement = {"device_map": "auto" if spread else device}
        with self._reading("weights"):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.name, dtype=dtype, output_loading_info=True, **placement, **self._options
            )
            model, report = loaded
            model = model if placement else model.to(device)
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{self.name} lacks weights that a causal language model needs ({missing[0]}), so they would "
                "be random. Use the checkpoint of the whole language model."
            )
        return model

    def _fits(self, device: torch.device, dtype: torch.dtype) -> bool:
        with torch.device("meta"):
            shape = AutoModelForCausalLM.from_config(
                self.config, trust_remote_code=self._options["trust_remote_code"]
            )
        return bool(shape.num_parameters() * dtype.itemsize < 0.8 * torch.cuda.mem_get_info(device)[0])

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub, safetensors and tokenizers each raise their own kinds
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{self.name} needs code from its own repository. Read that code, and pass "
                    "--trust-remote-code to run it."
                ) from error
            remedy = "Check the name or folder, the network, and your access to the model."
            if is_out_of_memory(error):
                remedy = "Free some memory, or choose a smaller dtype or another device."
            raise InputError(
                f"Cannot load the {part} of {self.name}: {first_line(error)} {remedy}"
            ) from error
