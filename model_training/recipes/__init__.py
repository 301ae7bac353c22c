"""The recipes by name. Listing their names does not import torch."""

from typing import TYPE_CHECKING

from zoogate.registry import Registry

if TYPE_CHECKING:
    from model_training.recipes.contract import Recipe

RECIPE_NAMES = (
    "natural",
    "pgd-at",
    "trades",
    "alp",
    "ens-at",
    "deep-defense",
    "convex",
    "rse",
    "adp",
    "feature-denoising",
    "gaussian",
)

RECIPES: Registry[Recipe] = Registry(
    "recipe", {name: f"{__name__}.{name.replace('-', '_')}:RECIPE" for name in RECIPE_NAMES}
)
