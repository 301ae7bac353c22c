"""Table cells that name a model, or state whether a target is met."""

HELD_OUT_MODELS = ("keras_cnn", "resnet20_pgd_linf8", "vit_tiny")  # No attack setting was tuned on these.


def format_model_name(model: str) -> str:
    return f"`{model}` (held out)" if model in HELD_OUT_MODELS else f"`{model}`"


def format_verdict(is_met: object) -> str:
    return "met" if is_met else "**missed**"
