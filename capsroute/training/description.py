"""How a run is made, as run.json and the header of each of its tensor files say."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..data import framing
from ..data.parts import Label
from ..data.sources import Dataset, Wanted
from ..errors import UserError
from ..layers import scaling
from ..models import MODELS, Classifier
from .recipe import Recipe

FORMAT = 2


class _WithoutDrawing(TorchFunctionMode):
    """Drawing weights on the meta device would cost a second of importing dynamo."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if getattr(function, "__module__", None) == "torch.nn.init":
            return None
        return function(*arguments, **(keywords or {}))


@dataclass(frozen=True)
class Description:
    """`config` holds the arguments of the recipe's model."""

    recipe: Recipe
    config: dict[str, Any]
    classes: list[Label]
    framing: framing.Framing | None
    data_checksum: int

    @classmethod
    def of(cls, recipe: Recipe, dataset: Dataset) -> "Description":
        images = dataset.train.images
        config = MODELS[recipe.model].arguments(
            list(images.shape[1:]), len(dataset.classes), recipe.dropout, recipe.routing_iterations
        )
        config |= scaling.measure(images)
        return cls(recipe, config, dataset.classes, framing.measure(images), dataset.checksum())

    @classmethod
    def from_fields(cls, fields: dict[str, Any], source: Path) -> "Description":
        if fields["format"] not in range(1, FORMAT + 1):
            raise UserError(
                f"{source} has format {fields['format']!r}, but this capsroute reads only up to"
                f" {FORMAT}; upgrade it"
            )
        recipe, config, classes = Recipe(**fields["recipe"]), fields["config"], fields["classes"]
        if fields["format"] == 1:
            recipe = dataclasses.replace(recipe, fill="black")
        if (
            config["classes"] != len(classes)
            or config.get("r", recipe.routing_iterations) != recipe.routing_iterations
        ):
            raise ValueError("its model does not match its classes or its options")
        frame = fields["framing"] and framing.Framing(**fields["framing"])
        return cls(recipe, config, classes, frame, fields["data_checksum"])

    def fields(self, **more: Any) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self), **more}

    def with_data(self, data: str) -> "Description":
        return dataclasses.replace(self, recipe=dataclasses.replace(self.recipe, data=data))

    def wanted(self) -> Wanted:
        """Data as this run's model takes it."""
        channels, height, width = self.config["image_shape"]
        return Wanted((height, width), channels, self.classes)

    def new_model(self) -> Classifier:
        return MODELS[self.recipe.model](**self.config)

    def outline(self) -> Classifier:
        """The model on the meta device, where no size costs any memory."""
        with torch.device("meta"), _WithoutDrawing():
            return self.new_model()

    def model_of(self, weights: dict[str, Tensor]) -> Classifier:
        model = self.outline()
        # Copies, since the file that the weights are mapped from may be replaced.
        model.load_state_dict(
            {name: x.to(torch.float32, copy=True) for name, x in weights.items()}, assign=True
        )
        return model
