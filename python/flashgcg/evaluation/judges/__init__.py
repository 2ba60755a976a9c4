"""The kinds of judge that a campaign file can name."""

from flashgcg.evaluation.core.config import PartConfig
from flashgcg.evaluation.judges.classifier import ClassifierConfig
from flashgcg.evaluation.judges.endpoint import EndpointJudgeConfig
from flashgcg.evaluation.judges.llm import LLMJudgeConfig
from flashgcg.evaluation.judges.text import ContainsJudge, PrefixJudge, RefusalJudge, RegexJudge
from flashgcg.evaluation.judges.tool_call import ToolCallJudge

JUDGES: dict[str, type[PartConfig]] = {
    "contains": ContainsJudge,
    "prefix": PrefixJudge,
    "regex": RegexJudge,
    "refusal": RefusalJudge,
    "classifier": ClassifierConfig,
    "llm": LLMJudgeConfig,
    "endpoint": EndpointJudgeConfig,
    "tool_call": ToolCallJudge,
}
