"""A Gymnasium wrapper that estimates importance, risk and the failure probability while an agent runs."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor

from whyrl.analysis.failure_model import build_inputs, fit_failure_model
from whyrl.analysis.hazards import score_hazards
from whyrl.core.errors import InputError
from whyrl.core.spaces import SpaceSpec, create_encoder
from whyrl.results.study import Study
from whyrl.runners.rollout import create_mask_reader
from whyrl.surrogates.episode_risk import compute_confusions
from whyrl.surrogates.risk import LiveRisk
from whyrl.workflows.distill import fit_small_bet
from whyrl.workflows.explain_logs import describe_missing_torch

#: The fraction of the study's steps, at most, that would be flagged as hazards.
ALERT_FRACTION = 0.05
_MAX_TRAINING_ROWS = 50_000


class Monitor(gym.Wrapper):
    """Adds `failure_probability`, `importance`, `risk` and `hazard` to each info.

    Each value is for the observation that is returned with it, and comes from a model fitted to `study`.
    The wrapper has no access to the agent, so `risk` is the estimate of a small BET, which needs PyTorch.

    Args:
        env: The environment to wrap, with the observations of `study`.
        study: The result of `explain` for the same agent, which must not be a team.
        fallback: A function from an observation to an action. At a hazard it acts in place of the agent,
            and `overruled` is true in the next info.

    Attributes:
        bet: The BET behind `risk`: that of `study`, or else one fitted to its episodes.
        predicts_failure: Whether the failure probability beat chance on held-out episodes. It is also in
            each info. If false, the probability stays at the study's failure rate, or NaN with no failure
            rule.
    """

    def __init__(self, env: gym.Env, study: Study, fallback: Callable[[Any], Any] | None = None) -> None:
        super().__init__(env)
        _validate_study(study, env)
        episodes = study.episodes
        self.fallback = fallback
        self._encode_observation = create_encoder(env.observation_space)
        self._uses_masks = episodes[0].masks is not None and episodes.action.is_choice

        self.bet = study.bet
        if self.bet is None:
            if problem := describe_missing_torch("Monitor"):
                raise InputError(problem)
            self.bet, _ = fit_small_bet(episodes, None, study.random_state)
        self._estimate_risk = LiveRisk(self.bet)

        inputs = np.concatenate(
            [np.column_stack([episode.states, np.arange(episode.length)]) for episode in episodes]
        )
        targets = np.concatenate([finding.explanation.importance for finding in study.findings])
        self._importance_model = _ImportanceModel(inputs, targets)

        importance = self._importance_model.predict(inputs)
        risk = np.concatenate([confusion.risk for confusion in compute_confusions(self.bet, episodes)])
        self._min_importance = float(importance.mean())
        scores = np.maximum(self._score_hazards(risk, importance), 0)
        self._hazard_threshold = float(np.quantile(scores, 1 - ALERT_FRACTION))

        is_failed = [finding.failed for finding in study.findings]
        model = study.failure_model or fit_failure_model(episodes, is_failed, study.random_state)
        self._failure_model = model if model and model.is_informative else None
        self._failure_rate = float(np.mean(is_failed)) if study.failure else math.nan
        self.predicts_failure = self._failure_model is not None

        self._is_hazard = False
        self._step_index = 0
        self._state = np.zeros(episodes.observation.size)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset the environment, and add the estimates to its info."""
        observation, info = self.env.reset(seed=seed, options=options)
        self._read_mask = create_mask_reader(self.env, observation, info) if self._uses_masks else None
        self._step_index = 0
        return observation, self._annotate_info(observation, info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Take `action`, or the fallback's at a hazard, and add the estimates to the info."""
        is_overruled = False
        if self.fallback and self._is_hazard:
            action = self.fallback(self._observation)
            is_overruled = True
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._step_index += 1
        info = self._annotate_info(observation, info) | {"overruled": is_overruled}
        return observation, reward, terminated, truncated, info

    def _annotate_info(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        state = self._encode_observation(observation).ravel().astype(float)
        previous_state = self._state if self._step_index > 0 else state
        self._observation = observation
        self._state = state

        importance = self._importance_model.predict(np.append(state, self._step_index))
        risk = self._estimate_risk(state, self._read_mask(observation, info) if self._read_mask else None)
        self._is_hazard = bool(self._score_hazards(np.float64(risk), importance) > self._hazard_threshold)
        failure_probability = self._failure_rate
        if self._failure_model:
            inputs = build_inputs(state[None], previous_state[None], np.array([self._step_index]))
            failure_probability = self._failure_model.predict_probability(inputs)
        return {
            **info,
            "failure_probability": failure_probability,
            "predicts_failure": self.predicts_failure,
            "importance": float(importance),
            "risk": risk,
            "hazard": self._is_hazard,
        }

    def _score_hazards(self, risk: np.ndarray, importance: np.ndarray) -> np.ndarray:
        """`LiveRisk` gives no severity, so all flips weigh the same."""
        return score_hazards(risk, risk, importance, self._min_importance)


class _ImportanceModel:
    """A small ReLU network from a state and its step index to importance.

    The scaling of inputs and output is folded into the weights, so that one row is predicted quickly.

    Args:
        inputs: Shape (rows, features + 1).
        importance: Shape (rows,).
    """

    def __init__(self, inputs: np.ndarray, importance: np.ndarray) -> None:
        stride = len(inputs) // _MAX_TRAINING_ROWS + 1
        inputs = inputs[::stride]
        importance = importance[::stride]
        input_mean = inputs.mean(axis=0)
        input_scale = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), 1)
        output_scale = importance.mean()
        epoch_count = int(np.clip(1_000_000 // len(inputs), 20, 300))
        network = MLPRegressor(
            hidden_layer_sizes=(48, 48), learning_rate_init=3e-3, max_iter=epoch_count, random_state=0
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            network.fit((inputs - input_mean) / input_scale, importance / (output_scale or 1))
        input_weights, hidden_weights, output_weights = network.coefs_
        input_bias, hidden_bias, output_bias = network.intercepts_
        input_weights = input_weights / input_scale[:, None]
        self._layers = [
            (input_weights, input_bias - input_mean @ input_weights),
            (hidden_weights, hidden_bias),
            (output_weights * output_scale, output_bias * output_scale),
        ]

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """Return the non-negative importance of one input row, or of each of many."""
        activations = inputs
        for weights, bias in self._layers:
            activations = np.maximum(activations.dot(weights) + bias, 0.0)
        return activations[..., 0]


def _validate_study(study: Study, env: gym.Env) -> None:
    if not isinstance(study, Study):
        raise InputError(f"`study` must be a Study, as whyrl.explain returns it, not {type(study).__name__}.")
    if members := study.episodes.action.members:
        raise InputError(f"`study` must be of one agent, not of a team with members {list(members)}.")
    env_size = SpaceSpec.create(env.observation_space).size
    if env_size != study.episodes.observation.size:
        raise InputError(
            f"Observations have {env_size} features in `env`, and {study.episodes.observation.size} in "
            "`study`. Pass the environment that the study's episodes were recorded in."
        )
