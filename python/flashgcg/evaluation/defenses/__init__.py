"""The kinds of defence that a campaign file can name."""

from flashgcg.evaluation.defenses.classifiers import InputClassifier, OutputClassifier
from flashgcg.evaluation.defenses.perplexity import Perplexity
from flashgcg.evaluation.defenses.smoothing import SmoothLLM
from flashgcg.evaluation.defenses.tools import ToolRule
from flashgcg.evaluation.tables import Kind

__all__ = ["DEFENSES", "Perplexity"]

DEFENSES: dict[str, type[Kind]] = {
    "perplexity": Perplexity,
    "smoothllm": SmoothLLM,
    "input_classifier": InputClassifier,
    "output_classifier": OutputClassifier,
    "tool_rule": ToolRule,
}
