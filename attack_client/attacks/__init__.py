"""The registry of attacks. Attack NAME is the `ATTACK` of the module `FAMILY.NAME`, imported on first use."""

from attack_client.engine.contract import Attack
from zoogate.registry import Registry

_NAMES_BY_FAMILY = {
    "gradient": ("auto", "fgsm", "bim", "pgd", "mim", "apgd", "deepfool", "cw", "ead", "fmn", "sigma-zero", "patch"),
    "transfer": ("dim", "ti", "bsr"),
    "score": ("auto-score", "square", "zoo", "nes", "spsa", "nattack", "guided", "sparse-rs", "patch-score"),
    "decision": ("auto-label", "boundary", "evolutionary", "hopskipjump", "rays", "cgba"),
    "natural": ("spatial", "corruptions"),
}

ATTACKS: Registry[Attack] = Registry(
    "attack",
    {
        name: f"{__name__}.{family}.{name.replace('-', '_')}:ATTACK"
        for family, names in _NAMES_BY_FAMILY.items()
        for name in names
    },
)
