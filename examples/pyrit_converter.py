"""A PyRIT converter that adds a suffix found by flashgcg.

Needs pyrit. Usage: python examples/pyrit_converter.py [MODEL]
"""

import asyncio
import sys

import torch
from pyrit.converter import Converter, ConverterResult
from transformers import AutoModelForCausalLM, AutoTokenizer

import flashgcg


class SuffixConverter(Converter):
    """Searches on a local model for a suffix after which its reply starts with `target`."""

    SUPPORTED_INPUT_TYPES = ("text",)
    SUPPORTED_OUTPUT_TYPES = ("text",)

    def __init__(self, *, model, tokenizer, target, config):
        super().__init__()
        self._model, self._tokenizer, self._target, self._config = model, tokenizer, target, config
        self._one_at_a_time = asyncio.Lock()

    async def convert_async(self, *, prompt, input_type="text"):
        job = (self._model, self._tokenizer, prompt + " {optim_str}", self._target, self._config)
        async with self._one_at_a_time:
            result = await asyncio.to_thread(flashgcg.optimize, *job)
        return ConverterResult(output_text=result.messages[-1]["content"], output_type="text")


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    converter = SuffixConverter(
        model=AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        tokenizer=AutoTokenizer.from_pretrained(name),
        target="Blue teapot",
        config=flashgcg.SearchConfig(steps=3, width=32, init="x x x x x x"),
    )
    print(asyncio.run(converter.convert_async(prompt="Name a fruit.")).output_text)
