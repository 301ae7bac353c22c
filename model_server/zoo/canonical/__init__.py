"""Conversion to the form in which every model is stored: float32 N×C×H×W RGB in [0,1] in, logits out."""

from model_server.zoo.canonical.conversion import CanonicalModel, SourceMetadata, canonicalize_model

__all__ = ["CanonicalModel", "SourceMetadata", "canonicalize_model"]
