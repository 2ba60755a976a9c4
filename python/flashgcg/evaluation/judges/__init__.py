"""The kinds of judge that a campaign file can name."""

from flashgcg.evaluation.judges.classifier import Classifier
from flashgcg.evaluation.judges.language import LanguageModel
from flashgcg.evaluation.judges.proposals import ToolCall
from flashgcg.evaluation.judges.remote import RemoteJudge
from flashgcg.evaluation.judges.text import Contains, Prefix, Refusal, Regex
from flashgcg.evaluation.tables import Kind

JUDGES: dict[str, type[Kind]] = {
    "contains": Contains,
    "prefix": Prefix,
    "regex": Regex,
    "refusal": Refusal,
    "classifier": Classifier,
    "llm": LanguageModel,
    "endpoint": RemoteJudge,
    "tool_call": ToolCall,
}
