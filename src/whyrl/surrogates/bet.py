"""BET, the Backbone Extract Tree: a transparent copy of a policy that shows where it is error-prone.

Liu et al., "BET: Explaining Deep Reinforcement Learning through The Error-Prone Decisions", 2024.
"""

import os
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from whyrl.core.errors import InputError, needs_extra, require_choice, require_count
from whyrl.io.files import Format, StoredWeights, read_weights, wrap_read_errors, write_weights
from whyrl.policies.env_setup import EnvSetup
from whyrl.surrogates.backbone import DISTANCES, ROUTINGS, Node, select_mask_rows
from whyrl.surrogates.bones import Bone, FeatureRange, PathStep, describe_bones, index_bones
from whyrl.surrogates.clustering import BackboneBuilder
from whyrl.surrogates.perturbation import Perturbation, PerturbationSearch
from whyrl.surrogates.risk import Calibration, Confusion, compute_raw_confusion, fit_calibration
from whyrl.surrogates.state_space import NOISE_FRACTION, StateSpace
from whyrl.surrogates.surrogate import Oracle, Surrogate, TrainingData

FORMAT = Format("whyrl-bet", 2)
_MAX_CALIBRATION_ROWS = 20_000
_PERTURBATION_BATCH_SIZE = 500


class BET(Surrogate):
    """A transparent copy of a policy, as a scikit-learn classifier with `risk`.

    Each action is represented by a few prototype states, its bones. In every method, `X` has shape
    (rows, features), and `masks` has shape (rows, actions) and is True for a legal action.

    Args:
        refine: If True, the backbone has one level, and each bone is a recorded state with a learned metric.
            Fitting that needs the `torch` extra. If False, it is the paper's tree of cluster centres.
        max_bones: With `refine`, the maximum number of bones.
        steps: With `refine`, the number of gradient steps. Default: 150 to 16,000, by the amount of data.
        bones_per_action: Without `refine`, the clusters of each action in each node.
        max_depth: Without `refine`, the maximum number of levels.
        distance: Without `refine`: "euclidean", "manhattan", "chebyshev" or "cosine".
        routing: Without `refine`: "mean" descends by the mean distance to an action's bones, and "kernel" by
            the posterior.
        sigma: Without `refine`, the kernel width. Default: each node's mean distance to the nearest bone.
        noise: The observation noise behind `risk`, as a fraction of each feature's standard deviation.
        action_bins: The number of classes into which continuous or multi-part actions are grouped.
        random_state: The seed of all random draws.

    Attributes:
        bones_: A description of each bone.
        size_: The number of bones.
        root_: The backbone.
        calibration_: Maps the backbone's probability of a changed decision to `risk`.
        cost_: The paper's objective (equation 8), or None with `refine`.
    """

    unit = "bones"
    cost_: float | None

    def __init__(
        self,
        refine: bool = True,
        max_bones: int = 256,
        steps: int | None = None,
        bones_per_action: int = 4,
        max_depth: int = 10,
        distance: str = "euclidean",
        routing: str = "mean",
        sigma: float | None = None,
        noise: float = NOISE_FRACTION,
        action_bins: int | None = None,
        random_state: int = 0,
    ) -> None:
        super().__init__(action_bins, random_state)
        self.refine = refine
        self.max_bones = max_bones
        self.steps = steps
        self.bones_per_action = bones_per_action
        self.max_depth = max_depth
        self.distance = distance
        self.routing = routing
        self.sigma = sigma
        self.noise = noise

    @property
    def noise_description(self) -> str:
        """The noise that `risk` refers to, as a phrase for reports."""
        if self.space_.discrete.all():
            return "a move to a neighbouring state"
        return f"{self.noise:.0%} observation noise"

    def risk(self, X: ArrayLike, masks: ArrayLike | None = None) -> np.ndarray:
        """Return the calibrated probability that `noise` changes each decision, of shape (rows,)."""
        return self.confusion(X, masks).risk

    def confusion(
        self, X: ArrayLike, masks: ArrayLike | None = None, taken: ArrayLike | None = None
    ) -> Confusion:
        """Return each decision's risk, the action that it is confused with, and the severity.

        Args:
            X: The states.
            masks: The legal actions.
            taken: The agent's actions, which are then never returned as rivals. Default: the predicted ones.
        """
        states, action_masks = self._validate_inputs(X, masks)
        taken_indices = None if taken is None else self._encode_actions(np.asarray(taken))
        raw = self._compute_raw_confusion(states, self.select_class_masks(action_masks), taken_indices)
        return Confusion(self.calibration_(raw.risk), self._decode_actions(raw.rivals), raw.severity)

    def remoteness(self, X: ArrayLike, masks: ArrayLike | None = None) -> np.ndarray:
        """Return each state's distance to the nearest bone, which is the paper's error-proneness score."""
        states, action_masks = self._validate_inputs(X, masks)
        points = self.space_.standardize(states)
        distances = np.empty(len(states))
        for node, rows, _ in self.root_.iter_terminal_nodes(points, self.select_class_masks(action_masks)):
            distances[rows] = node.compute_distances(points[rows]).min(axis=1)
        return distances

    def decision_path(self, state: ArrayLike, mask: ArrayLike | None = None) -> list[PathStep]:
        """Return the nodes that `state` (features,) passes through, given its legal actions `mask`."""
        states, action_masks = self._validate_inputs(
            np.reshape(state, (1, -1)), None if mask is None else [mask]
        )
        class_masks = self.select_class_masks(action_masks)
        points = self.space_.standardize(states)
        bone_offsets = index_bones(self.root_)
        terminal_node, _, _ = next(self.root_.iter_terminal_nodes(points, class_masks))
        path = []
        node = self.root_
        while True:
            posterior = node.compute_posterior(points, class_masks)
            actions = posterior.argmax(axis=1) if node is terminal_node else node.route(points, class_masks)
            bone = int(node.find_closest_bones(points, actions)[0])
            distance = float(node.compute_distances(points)[0, bone])
            path.append(
                PathStep(self._decode_actions(actions[0]), posterior[0], bone_offsets[node] + bone, distance)
            )
            if node is terminal_node:
                return path
            node = node.children[int(actions[0])]

    def perturb(
        self, X: ArrayLike, masks: ArrayLike | None = None, oracle: Oracle | None = None
    ) -> list[Perturbation | None]:
        """Return for each state the smallest change found that changes the decision, or None if none was.

        Args:
            X: The states. The perturbed states stay inside the fitted bounds.
            masks: The legal actions.
            oracle: The real agent, as a `whyrl.Teacher`, on which the last line search then runs.
        """
        states, action_masks = self._validate_inputs(X, masks)
        perturbations = []
        for rows in np.array_split(np.arange(len(states)), len(states) // _PERTURBATION_BATCH_SIZE + 1):
            perturbations += self._perturb_batch(states[rows], select_mask_rows(action_masks, rows), oracle)
        return perturbations

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to `path`, as safetensors. Every command accepts the file as an agent."""
        write_weights(Path(path), *self.to_stored())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return the model that `save` wrote to `path`. It does not need torch."""
        with wrap_read_errors(Path(path), "a saved BET"):
            header, arrays = read_weights(Path(path))
            FORMAT.check(header, Path(path))
            return cls.restore(header, arrays)

    def to_stored(self) -> StoredWeights:
        """Return the header and the arrays that `save` writes."""
        check_is_fitted(self)
        arrays = {f"space/{name}": array for name, array in asdict(self.space_).items()}
        arrays["examples"] = np.array([bone.state for bone in self.bones_])
        if self.codebook_ is not None:
            arrays["codebook"] = self.codebook_
        header = FORMAT.build_header(
            settings={name: np.asarray(value).tolist() for name, value in self.get_params().items()},
            classes=self.classes_.tolist(),
            feature_names=list(getattr(self, "feature_names_in_", [])),
            backbone=self.root_.serialize(arrays),
            bones=[[bone.row, bone.share, bone.agreement, bone.traits] for bone in self.bones_],
            calibration=self.calibration_,
            cost=self.cost_,
            env_setup=self.env_setup.to_json(),
        )
        return header, arrays

    @classmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        """Return the model for which `stored` gave `header` and `arrays`."""
        bet = cls(**header["settings"])
        bet.classes_ = np.array(header["classes"])
        bet.codebook_ = arrays.get("codebook")
        bet.space_ = StateSpace(**{field.name: arrays[f"space/{field.name}"] for field in fields(StateSpace)})
        bet.env_setup = EnvSetup.from_json(header.get("env_setup"))  # absent in version 1
        bet.n_features_in_ = len(bet.space_.scale)
        if header["feature_names"]:
            bet.feature_names_in_ = np.array(header["feature_names"], object)
        bet.root_ = Node.deserialize(header["backbone"], arrays)
        actions = bet._decode_actions(np.concatenate([node.actions for node in bet.root_.walk()]))
        bet.bones_ = []
        for action, state, description in zip(actions, arrays["examples"], header["bones"], strict=True):
            row, coverage, agreement, ranges = description
            traits = [FeatureRange(*feature_range) for feature_range in ranges]
            bet.bones_.append(Bone(action, row, state, coverage, agreement, traits))
        bet.size_ = len(actions)
        bet.calibration_ = Calibration(*header["calibration"])
        bet.cost_ = header["cost"]
        return bet

    def _fit_model(self, data: TrainingData) -> None:
        self._validate_settings()
        rng = np.random.default_rng(self.random_state)
        self.root_, self.cost_ = self._fit_backbone(data, rng)
        bones = describe_bones(self.root_, self.space_, data.recorded)
        self.bones_ = [bone._replace(action=self._decode_actions(bone.action)) for bone in bones]
        self.size_ = len(bones)
        self.calibration_ = self._calibrate_risk(data, rng)

    def _fit_backbone(self, data: TrainingData, rng: np.random.Generator) -> tuple[Node, float | None]:
        training = self._standardize_decisions(data.training)
        if not self.refine:
            builder = BackboneBuilder(
                len(self.classes_), self.bones_per_action, self.distance, self.routing, self.sigma, rng
            )
            root = builder.build_subtree(training, self.max_depth)
            return root, builder.cost
        with needs_extra("torch", "Fitting a refined BET"):
            from whyrl.surrogates.refinement import fit_refined_node

        root = fit_refined_node(
            training,
            self._standardize_decisions(data.validation),
            self._standardize_decisions(data.recorded),
            class_count=len(self.classes_),
            max_bones=self.max_bones,
            step_count=self.steps,
            rng=rng,
        )
        return root, None

    def _calibrate_risk(self, data: TrainingData, rng: np.random.Generator) -> Calibration:
        """Calibrate on whether noise changes validation decisions: the oracle's, or else this model's."""
        row_count = len(data.validation.actions)
        rows = rng.integers(row_count, size=min(_MAX_CALIBRATION_ROWS, 20 * row_count))
        states, actions, class_masks = data.validation.take(rows)
        noisy_states = self.space_.add_noise(states, self.noise * rng.normal(size=states.shape))
        if data.oracle is None:
            noisy_actions = self._predict_posterior(noisy_states, class_masks).argmax(axis=1)
        else:
            labels = data.oracle.label(noisy_states, select_mask_rows(data.validation_masks, rows))
            noisy_actions = self._encode_actions(labels)
        return fit_calibration(
            self._compute_raw_confusion(states, class_masks).risk, noisy_actions != actions
        )

    def _predict_posterior(self, states: np.ndarray, class_masks: np.ndarray | None) -> np.ndarray:
        return self.root_.infer(self.space_.standardize(states), class_masks)

    def _compute_raw_confusion(
        self, states: np.ndarray, class_masks: np.ndarray | None, taken: np.ndarray | None = None
    ) -> Confusion:
        posterior = partial(self._predict_posterior, class_masks=class_masks)
        return compute_raw_confusion(posterior, self.space_, self.noise, states, taken)

    def _perturb_batch(
        self, states: np.ndarray, masks: np.ndarray | None, oracle: Oracle | None
    ) -> list[Perturbation | None]:
        select_actions = self.predict_unchecked if oracle is None else oracle.label
        original_actions = select_actions(states, masks)
        original_indices = self._encode_actions(original_actions)

        def is_agent_flipped(perturbed: np.ndarray, rows: np.ndarray) -> np.ndarray:
            actions = select_actions(perturbed, select_mask_rows(masks, rows))
            return self._encode_actions(actions) != original_indices[rows]

        class_masks = self.select_class_masks(masks)
        search = PerturbationSearch(self.root_, self.space_, states, class_masks, original_indices.clip(0))
        perturbed, sizes, is_confirmed = search.run(None if oracle is None else is_agent_flipped)
        confirmed_actions = select_actions(perturbed, masks)
        predicted_actions = self.predict_unchecked(perturbed, masks)
        perturbations: list[Perturbation | None] = []
        for row, size in enumerate(sizes.tolist()):
            if not 0 < size < np.inf:
                perturbations.append(None)
                continue
            new_action = confirmed_actions[row] if is_confirmed[row] else predicted_actions[row]
            confirmed = None if oracle is None else bool(is_confirmed[row])
            perturbations.append(
                Perturbation(perturbed[row], size, original_actions[row], new_action, confirmed)
            )
        return perturbations

    def _validate_settings(self) -> None:
        for name in ("max_bones", "bones_per_action", "max_depth"):
            require_count(name, getattr(self, name))
        if self.steps is not None:
            require_count("steps", self.steps)
        require_choice("distance", self.distance, DISTANCES)
        require_choice("routing", self.routing, ROUTINGS)
        for name in ("noise", "sigma"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"`{name}` must be above 0, not {value!r}.")
        if self.refine and self.distance != "euclidean":
            raise InputError(
                f"`distance={self.distance!r}` requires `refine=False`: a refined BET learns its distance."
            )
