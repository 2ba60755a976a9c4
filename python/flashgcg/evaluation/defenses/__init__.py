"""The kinds of defence that a campaign file can name."""

from flashgcg.evaluation.core.config import PartConfig
from flashgcg.evaluation.defenses.classifiers import InputClassifierConfig, OutputClassifierConfig
from flashgcg.evaluation.defenses.marking import Marker
from flashgcg.evaluation.defenses.perplexity import PerplexityConfig
from flashgcg.evaluation.defenses.smoothllm import SmoothLLMConfig
from flashgcg.evaluation.defenses.tool_rule import ToolRuleConfig

DEFENSES: dict[str, type[PartConfig]] = {
    "perplexity": PerplexityConfig,
    "smoothllm": SmoothLLMConfig,
    "input_classifier": InputClassifierConfig,
    "output_classifier": OutputClassifierConfig,
    "tool_rule": ToolRuleConfig,
    "marking": Marker,
}
