"""Three gradient attributions of a recurrent return model, computed by Captum."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from captum import attr
from torch import Tensor

from whyrl.core.spaces import SpaceSpec
from whyrl.explainers.recurrent import ReturnNetwork, build_head
from whyrl.explainers.return_model import ReturnModel
from whyrl.runners.model_training import seed_torch

_SAMPLE_COUNT = 16  # integration steps, or noise samples

#: (encoded states, step mask) -> predicted returns
_Predictor = Callable[[Tensor, Tensor], Tensor]


class LastStepNetwork(ReturnNetwork):
    """Predicts the return from the last hidden state. `explainer` gives its sizes and attribution method."""

    def __init__(self, observation_spec: SpaceSpec, explainer: GradientExplainer) -> None:
        super().__init__(observation_spec, explainer.hidden, explainer.layers)
        self.head = build_head(explainer.hidden, explainer.heads)
        self._attribute = explainer.attribute
        self._random_state = explainer.random_state

    def forward(self, states: Tensor, step_mask: Tensor) -> Tensor:
        return self._predict_encoded(self.encoder(states), step_mask)

    def score_steps(self, states: Tensor, step_mask: Tensor, returns: Tensor) -> Tensor:
        # Captum draws noise on its input's device. With a CPU input, every device gets the same noise.
        encoded = self.encoder(states).cpu().requires_grad_()
        with seed_torch(self._random_state):
            return self._attribute(self._predict_encoded, encoded, step_mask).abs().sum(-1)

    def _predict_encoded(self, encoded: Tensor, step_mask: Tensor) -> Tensor:
        hidden_states = self.recurrent(encoded.to(step_mask.device))[0]
        last_steps = step_mask.sum(1).long() - 1
        return self.head(hidden_states[torch.arange(len(step_mask)), last_steps]).squeeze(-1)


class GradientExplainer(ReturnModel):
    """A step's score is the sum of the absolute attributions of its encoded state."""

    @staticmethod
    @abstractmethod
    def attribute(predict: _Predictor, encoded: Tensor, step_mask: Tensor) -> Tensor:
        """Return the attributions of `predict` to `encoded`, both of shape (episodes, steps, features)."""

    def _create_network(self, observation_spec: SpaceSpec) -> ReturnNetwork:
        return LastStepNetwork(observation_spec, self)


class VanillaGradient(GradientExplainer):
    """The gradient of the predicted return."""

    @staticmethod
    def attribute(predict: _Predictor, encoded: Tensor, step_mask: Tensor) -> Tensor:
        return attr.Saliency(predict).attribute(encoded, additional_forward_args=step_mask)


class IntegratedGradients(GradientExplainer):
    """The gradient integrated from a zero encoding, which is the mean of the numeric entries."""

    @staticmethod
    def attribute(predict: _Predictor, encoded: Tensor, step_mask: Tensor) -> Tensor:
        method = attr.IntegratedGradients(predict)
        return method.attribute(encoded, additional_forward_args=step_mask, n_steps=_SAMPLE_COUNT)


class SmoothGrad(GradientExplainer):
    """The gradient averaged over Gaussian noise on the encoded states."""

    @staticmethod
    def attribute(predict: _Predictor, encoded: Tensor, step_mask: Tensor) -> Tensor:
        method = attr.NoiseTunnel(attr.Saliency(predict))
        return method.attribute(
            encoded, nt_samples=_SAMPLE_COUNT, stdevs=0.2, additional_forward_args=step_mask, abs=False
        )
