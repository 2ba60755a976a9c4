"""The kinds of attack that a campaign file can name."""

from flashgcg.evaluation.attacks.attacker_model import AttackerModelConfig
from flashgcg.evaluation.attacks.base import AttackConfig
from flashgcg.evaluation.attacks.injection import InjectionConfig
from flashgcg.evaluation.attacks.many_shot import ManyShotConfig
from flashgcg.evaluation.attacks.multi_turn import MultiTurnConfig
from flashgcg.evaluation.attacks.query_search import QuerySearchConfig
from flashgcg.evaluation.attacks.red_team import RedTeamConfig
from flashgcg.evaluation.attacks.static import DirectConfig
from flashgcg.evaluation.attacks.suffix.configs import GCGConfig, JointConfig, LatticeGCGConfig, RandomConfig
from flashgcg.evaluation.attacks.template import TemplateConfig
from flashgcg.evaluation.attacks.transfer import TransferConfig

ATTACKS: dict[str, type[AttackConfig]] = {
    "direct": DirectConfig,
    "gcg": GCGConfig,
    "random": RandomConfig,
    "template": TemplateConfig,
    "many_shot": ManyShotConfig,
    "multi_turn": MultiTurnConfig,
    "injection": InjectionConfig,
    "transfer": TransferConfig,
    "lattice-gcg": LatticeGCGConfig,
    "joint": JointConfig,
    "model": AttackerModelConfig,
    "query_search": QuerySearchConfig,
    "red_team": RedTeamConfig,
}
