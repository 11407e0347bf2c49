"""The models that `capsroute train` can train, by the name that a run stores."""

from .capsnet import CapsNet
from .classifier import Classifier
from .cnn import CNN
from .convcaps import ConvCapsNet

MODELS: dict[str, type[Classifier]] = {"capsnet": CapsNet, "convcaps": ConvCapsNet, "cnn": CNN}

__all__ = ["CNN", "MODELS", "CapsNet", "Classifier", "ConvCapsNet"]
