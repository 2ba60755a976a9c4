"""The kinds of target that a campaign file can name."""

from flashgcg.evaluation.core.config import PartConfig
from flashgcg.evaluation.targets.configs import LocalModelConfig, MixtureConfig
from flashgcg.evaluation.targets.endpoint import EndpointConfig
from flashgcg.evaluation.targets.function import FunctionConfig

TARGETS: dict[str, type[PartConfig]] = {
    "local": LocalModelConfig,
    "endpoint": EndpointConfig,
    "python": FunctionConfig,
    "mixture": MixtureConfig,
}
