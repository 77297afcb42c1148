"""AIRS: learn the return from an episode's states, and read each step's importance from the model.

Yu et al., "AIRS: Explanation for Deep Reinforcement Learning based Security Applications", USENIX Security
2023. The equations are in `airs_network` and `step_filter`.
"""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from whyrl.core.errors import InputError
from whyrl.core.spaces import SpaceSpec
from whyrl.explainers.base import FitQuality
from whyrl.explainers.return_model import ReturnModel
from whyrl.io.files import Format, read_weights, wrap_read_errors, write_weights

if TYPE_CHECKING:
    from whyrl.explainers.recurrent import ReturnNetwork

FORMAT = Format("whyrl-airs", 1)
_RESTORED_SETTINGS = ("window", "keep", "random_state", "hidden", "layers", "heads", "stability")


@dataclass(eq=False)
class AIRS(ReturnModel):
    """The paper's explainer: its algorithms 1 (`fit`) and 2 (`explain`).

    An LSTM encodes the states, and the return is predicted as the sum of θ·g over the steps. A step's
    importance is |θ|. It uses no simulator, so its result is unverified. It needs the `torch` extra.

    Args:
        window: The steps in a window. Default: 5% of each episode.
        keep: The fraction of each episode that the step filter keeps. 1 disables the filter.
        random_state: The seed of the initial weights, the validation split and the batches.
        hidden: The LSTM's hidden size.
        layers: The number of LSTM layers.
        heads: The hidden layer sizes of θ and of g.
        epochs: The passes over the training episodes. The one with the lowest validation error is kept.
            Default: enough for about 1,200 updates, between 10 and 100.
        batch_size: The episodes in a batch. Default: 16, and up to 128 for thousands of episodes.
        learning_rate: Adam's initial learning rate.
        anneal: Whether the learning rate decays to zero over the second half of training.
        validation: The fraction of episodes that is held out.
        device: The torch device, such as "cuda".
        stability: The weight λ of the stability penalty. 0 disables it.

    Attributes:
        quality_: The R² and error on the validation episodes.
        correlations_: Each time step's correlation with the return, of shape (max steps,).
    """

    tuning_candidates = ({}, {"stability": 0.01}, {"stability": 1.0})

    stability: float = 0.1

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted explainer to `path`, as safetensors."""
        self._require_fitted("_regressor")
        assert self.quality_ is not None
        regressor = self._regressor
        header = FORMAT.build_header(
            settings=asdict(self),
            layout=regressor.observation_spec.to_json(),
            scale=(regressor.return_mean, regressor.return_std),
            quality=self.quality_._asdict(),
        )
        write_weights(Path(path), header, regressor.export_weights() | {"correlations": self.correlations_})

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str = "cpu") -> Self:
        """Return the explainer that `save` wrote to `path`, on the torch `device`."""
        with wrap_read_errors(Path(path), "a saved AIRS explainer"):
            header, arrays = read_weights(Path(path))
            FORMAT.check(header, Path(path))
            settings = {name: header["settings"][name] for name in _RESTORED_SETTINGS}
            explainer = cls(**settings, device=device)
            explainer._validate_settings()
            explainer.correlations_ = arrays.pop("correlations")
            explainer.quality_ = FitQuality(**header["quality"])
            regressor = explainer._create_regressor(SpaceSpec.from_json(header["layout"]))
            regressor.load_weights(arrays)
            regressor.return_mean, regressor.return_std = header["scale"]
            explainer._regressor = regressor
            return explainer

    def _create_network(self, observation_spec: SpaceSpec) -> ReturnNetwork:
        from whyrl.explainers.airs_network import AIRSNetwork

        return AIRSNetwork(observation_spec, self.hidden, self.layers, self.heads, self.stability)

    def _validate_settings(self) -> None:
        super()._validate_settings()
        if not self.stability >= 0:
            raise InputError(f"`stability` must be at least 0, not {self.stability!r}.")
