"""Uses the names that docs/defenses.md mentions beside its example."""

from model_server.defenses.contract import Defense


def shift_logits(model, images, draws):
    """Add a normal value to logit 0, and a uniform value to logit 1."""
    logits = model(images).clone()
    logits[:, :1] += draws.normal(images, 1)
    logits[:, 1:2] += draws.uniform(images, 1)
    return logits


DEFENSE = Defense(shift_logits, random=True, on_output=True)
