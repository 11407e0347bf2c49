"""The models that `capsroute train` can train, by the name that a run stores."""

from .capsnet import CapsNet
from .classifier import Classifier
from .cnn import CNN

MODELS: dict[str, type[Classifier]] = {"capsnet": CapsNet, "cnn": CNN}

__all__ = ["CNN", "MODELS", "CapsNet", "Classifier"]
