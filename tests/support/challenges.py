"""Creates a challenge on the toy images without the subprocess that reads --data."""

import secrets

import numpy as np

from attack_client.data.dataset import compute_image_digest
from model_server.challenges.creation import ChallengeOptions, create_challenge
from tests.support import toys


def add_challenge(deployment, images, labels=None, model="linear", norm="linf", eps=None, queries=10, submissions=3):
    """Return the rules of a new challenge. `labels` defaults to the linear model's predictions."""
    samples = {
        "images": images,
        "digests": np.array([compute_image_digest(image) for image in images]),
        "labels": toys.compute_logits(images).argmax(axis=1) if labels is None else labels,
    }
    options = ChallengeOptions(model, norm, eps, queries, submissions)
    return create_challenge(deployment.home, f"challenge-{secrets.token_hex(4)}", options, samples)


def create_challenge_key(deployment, rules, **key_options):
    return deployment.create_key(models=rules.model, challenge=rules, **key_options)


def make_linf_examples(images, factor):
    """Return points towards each image's nearest boundary of the linear model, at `factor` times its L∞ distance."""
    weights = toys.make_weights().T
    labels = toys.compute_logits(images).argmax(axis=1)
    distances = [toys.compute_min_distances(images, "linf", targets=np.full(len(images), c)) for c in range(4)]
    targets = np.nanargmin(distances, axis=0)
    directions = np.sign(weights[targets] - weights[labels]).reshape(images.shape)
    return (images + factor * np.nanmin(distances, axis=0)[:, None, None, None] * directions).astype(np.float32)
