"""Training and batched inference for a `ReturnNetwork`."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from whyrl.core.episode import Episodes
from whyrl.core.errors import InputError, describe_exception
from whyrl.core.progress import show_progress
from whyrl.core.spaces import SpaceSpec
from whyrl.core.threads import limit_torch_threads
from whyrl.core.thumbnails import get_model_shape, get_model_states
from whyrl.explainers.base import FitQuality
from whyrl.explainers.recurrent import ReturnNetwork
from whyrl.runners.model_training import compute_decay_factor, seed_torch, split_episodes

_DEFAULT_UPDATE_COUNT = 1200
_DEFAULT_EPOCH_RANGE = (10, 100)
_MAX_STEP_COUNT = 10**6  # in the training and validation episodes together
_MAX_STATISTICS_VALUES = 10**7  # the state entries from which the inputs are standardised


class _Batch(NamedTuple):
    indices: list[int]  # of its episodes
    states: Tensor  # (episodes, steps, entries), padded with zeros
    step_mask: Tensor  # (episodes, steps), 0 on padding


class ReturnRegressor:
    """A network on a device, with the standardisation of its targets.

    Args:
        create_network: Returns a new network for `observation_spec`.
        observation_spec: The observations that the network reads.
        name: The explainer's name, for messages.
        batch_size: The episodes in a batch. None gives 16, or more for thousands of episodes.
        device: The torch device.
        random_state: The seed of the initial weights, the validation split and the batches.
    """

    def __init__(
        self,
        create_network: Callable[[SpaceSpec], ReturnNetwork],
        observation_spec: SpaceSpec,
        *,
        name: str,
        batch_size: int | None,
        device: str,
        random_state: int,
    ) -> None:
        self.observation_spec = observation_spec
        self.return_mean = 0.0
        self.return_std = 1.0
        self._name = name
        self._batch_size = batch_size
        self._random_state = random_state
        self._entry_count = math.prod(get_model_shape(observation_spec))
        # Initialised on the CPU, so that every device starts from the same weights.
        with seed_torch(random_state):
            network = create_network(observation_spec)
        try:
            self.network = network.to(device)
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"`device={device!r}` is not available ({describe_exception(error)}). Use 'cpu'."
            ) from error

    @limit_torch_threads()
    @torch.enable_grad()
    def fit(
        self,
        episodes: Episodes,
        *,
        epochs: int | None,
        learning_rate: float,
        anneal: bool,
        validation_fraction: float,
    ) -> FitQuality:
        """Train, and keep the weights of the epoch with the lowest validation error (AIRS algorithm 1)."""
        rng = np.random.default_rng(self._random_state)
        training, validation = split_episodes(episodes, validation_fraction, _MAX_STEP_COUNT, rng)
        self._fit_statistics(training)

        batch_count = math.ceil(len(training) / self._get_batch_size(training))
        epoch_count = epochs or int(
            np.clip(round(_DEFAULT_UPDATE_COUNT / batch_count), *_DEFAULT_EPOCH_RANGE)
        )
        update_count = epoch_count * batch_count
        optimizer = torch.optim.Adam(self.network.parameters(), learning_rate, fused=True)
        scheduler = LambdaLR(
            optimizer, lambda update: compute_decay_factor(update, update_count) if anneal else 1
        )

        best_error = np.inf
        best_epoch = 0
        best_weights = None
        with show_progress(f"Fitting {self._name}", epoch_count, "epochs") as bar:
            for epoch in range(1, epoch_count + 1):
                self._train_epoch(training, scheduler, rng)
                error = float(np.mean((self.predict(validation) - validation.returns) ** 2))
                if error < best_error:
                    best_error = error
                    best_epoch = epoch
                    best_weights = copy.deepcopy(self.network.state_dict())
                bar.update()
        if best_weights is None:
            raise InputError(
                f"Fitting {self._name} with `learning_rate={learning_rate!r}` gave NaN. Lower it, or rescale "
                "the observations."
            )
        self.network.load_state_dict(best_weights)
        r2 = 1 - best_error / float(validation.returns.var()) if np.ptp(validation.returns) else None
        return FitQuality(r2, best_error**0.5, len(training), len(validation), best_epoch)

    @limit_torch_threads()
    @torch.no_grad()
    def predict(self, episodes: Episodes) -> np.ndarray:
        """Return the predicted returns, of shape (episodes,)."""
        predictions = np.empty(len(episodes))
        for indices, states, step_mask in self._iter_batches(episodes):
            predictions[indices] = self.network(states, step_mask).cpu().numpy()
        return self.return_mean + self.return_std * predictions

    @limit_torch_threads()
    @torch.no_grad()
    def score_steps(self, episodes: Episodes) -> list[np.ndarray]:
        """Return the network's scores for each episode, of shape (steps,)."""
        scores = {}
        targets = self._standardize_returns(episodes)
        for indices, states, step_mask in self._iter_batches(episodes):
            padded_scores = self.network.score_steps(states, step_mask, targets[indices]).cpu().numpy()
            for index, row in zip(indices, padded_scores, strict=True):
                scores[index] = row[: episodes[index].length]
        return [scores[index] for index in range(len(episodes))]

    def export_weights(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()}

    def load_weights(self, arrays: dict[str, np.ndarray]) -> None:
        self.network.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})

    def _fit_statistics(self, episodes: Episodes) -> None:
        lengths = [episode.length for episode in episodes]
        stride = sum(lengths) * self._entry_count // _MAX_STATISTICS_VALUES + 1
        states = [get_model_states(episode, self.observation_spec) for episode in episodes[::stride]]
        self.network.encoder.fit_statistics(self._to_tensor(np.concatenate(states)))
        self.network.typical_length.fill_(float(np.mean(lengths)))
        self.return_mean = float(episodes.returns.mean())
        self.return_std = float(episodes.returns.std()) or 1.0

    def _train_epoch(self, episodes: Episodes, scheduler: LambdaLR, rng: np.random.Generator) -> None:
        targets = self._standardize_returns(episodes)
        optimizer = scheduler.optimizer
        for indices, states, step_mask in self._iter_batches(episodes, rng):
            optimizer.zero_grad()
            self.network.compute_loss(states, step_mask, targets[indices]).backward()
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0, foreach=True)
            optimizer.step()
            scheduler.step()

    def _standardize_returns(self, episodes: Episodes) -> Tensor:
        return self._to_tensor((episodes.returns - self.return_mean) / self.return_std)

    def _get_batch_size(self, episodes: Episodes) -> int:
        return self._batch_size or int(np.clip(len(episodes) // 100, 16, 128))

    def _iter_batches(self, episodes: Episodes, rng: np.random.Generator | None = None) -> Iterator[_Batch]:
        """Yield batches of episodes of similar length, which minimises padding. `rng` shuffles them."""
        if episodes.observation.shape != self.observation_spec.shape:
            raise InputError(
                f"This {self._name} was fitted on observations of shape {self.observation_spec.shape}, and "
                f"`episodes` have {episodes.observation.shape}. Fit it on episodes of the same environment."
            )
        sort_keys = np.array([episode.length for episode in episodes], float)
        batch_size = self._get_batch_size(episodes)
        starts = np.arange(0, len(episodes), batch_size)
        if rng is not None:
            # Length often correlates with return, so batches of a single length would bias the gradient.
            sort_keys *= rng.uniform(0.6, 1.4, len(episodes))
            starts = rng.permutation(starts)
        order = np.argsort(sort_keys, kind="stable")
        for start in starts:
            yield self._build_batch(episodes, order[start : start + batch_size].tolist())

    def _build_batch(self, episodes: Episodes, indices: list[int]) -> _Batch:
        lengths = np.array([episodes[index].length for index in indices])
        step_mask = np.arange(lengths.max()) < lengths[:, None]
        states = np.zeros((*step_mask.shape, self._entry_count), np.float32)
        states[step_mask] = np.concatenate(
            [get_model_states(episodes[index], self.observation_spec) for index in indices]
        )
        return _Batch(indices, self._to_tensor(states), self._to_tensor(step_mask))

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.network.typical_length.device)
