"""Trains a refined BET: bones start at cluster centres, and gradient descent maximises agreement.

Halfway through, each bone is *anchored*: moved to a recorded state and frozen, so that it is a real step.
All states in this module are standardised, and actions are class indices.
"""

import numpy as np
import torch
from torch import Tensor, nn

from whyrl.core.progress import show_progress
from whyrl.core.threads import limit_torch_threads
from whyrl.surrogates.backbone import RefinedNode
from whyrl.surrogates.clustering import cluster_states
from whyrl.surrogates.surrogate import Decisions

_BONE_COUNTS = (16, 64, 256, 1024)
_PROJECTION_SIZE_RANGE = (12, 32)  # wider states are projected, to more dimensions for more data
_BATCH_SIZE = 512
_LEARNING_RATE = 0.012
_WARMUP_STEPS = 50
_ANCHOR_FRACTION = 0.5  # of the training steps
_MAX_ANCHOR_CANDIDATES = 20_000  # recorded states per action
_MIN_CLUSTER_STD = 0.03
_PROBABILITY_OFFSET = 1e-3  # bounds the loss on a state that is far from its action's bones
_MIN_RELATIVE_LOG_KERNEL = -3  # a bone that is always this far below the closest one is pruned


def fit_refined_node(
    training: Decisions,
    validation: Decisions,
    recorded: Decisions,
    *,
    class_count: int,
    max_bones: int,
    step_count: int | None,
    rng: np.random.Generator,
) -> RefinedNode:
    """Train nodes of increasing size, and return the smallest whose error is within about 10% of the best.

    Args:
        training: The decisions to train on.
        validation: The held-out decisions.
        recorded: The decisions whose states may become bones.
        class_count: The number of actions.
        max_bones: The maximum number of bones. Each action has at least one.
        step_count: The gradient steps for each size. None gives more for more data.
        rng: The source of all random draws.
    """
    row_count = len(training.actions)
    step_count = step_count or int(np.clip(max(10 * row_count**0.5, row_count / 32), 150, 16_000))
    max_bones = min(max_bones, max(16, row_count // 8))
    recorded_sample = recorded.subsample(50_000)
    nodes = []
    errors = []
    for bone_count in sorted({min(count, max_bones) for count in _BONE_COUNTS}):
        node = _train_node(training, recorded, bone_count, class_count, step_count, rng)
        # A few long episodes can dominate the validation error, so it is blended as in the .632 bootstrap.
        error = 0.632 * _measure_error_rate(node, validation) + 0.368 * _measure_error_rate(
            node, recorded_sample
        )
        nodes.append(node)
        errors.append(error)
        if error == 0:
            break
    return next(node for node, error in zip(nodes, errors, strict=True) if 0.9 * error <= min(errors))


class _KernelMixture(nn.Module):
    """The trainable form of a `RefinedNode`.

    Each bone's parameters are in coordinates that whiten its initial cluster, so one learning rate suits all.
    """

    def __init__(
        self, training: Decisions, bone_count: int, class_count: int, rng: np.random.Generator
    ) -> None:
        super().__init__()
        projection = _initialize_projection(training)
        feature_count, size = projection.shape
        points = training.states @ projection
        clusters = cluster_states(
            points, training.actions, _allocate_bones(training.actions, bone_count), rng
        )
        covariances = np.array(
            [np.cov(points[rows].T, bias=True).reshape(size, size) for _, rows in clusters]
        )
        ridges = _MIN_CLUSTER_STD**2 + 0.05 * np.trace(covariances, axis1=1, axis2=2) / size
        cholesky_factors = np.linalg.cholesky(covariances + ridges[:, None, None] * np.eye(size))
        self.cholesky_factors = _to_tensor(cholesky_factors)
        self.whitening = _to_tensor(np.linalg.inv(cholesky_factors))
        self.bones = _to_tensor(np.array([training.states[rows].mean(axis=0) for _, rows in clusters]))
        self.actions = torch.tensor([action for action, _ in clusters])
        self.membership = torch.eye(class_count)[self.actions]

        self.projection = nn.Parameter(_to_tensor(projection), requires_grad=size < feature_count)
        self.offsets = nn.Parameter(torch.zeros(len(clusters), size, 1))
        self.local_transforms = nn.Parameter(torch.eye(size).repeat(len(clusters), 1, 1))
        self.shared_transform = nn.Parameter(torch.eye(size))
        self.log_weights = nn.Parameter(torch.zeros(len(clusters)))
        # Logarithms, so that a kernel can narrow by orders of magnitude near a fine boundary.
        self.log_feature_scales = nn.Parameter(torch.zeros(len(clusters), 1, size))
        self.log_axis_scales = nn.Parameter(torch.zeros(len(clusters), size, 1))
        self.log_sharpness = nn.Parameter(torch.zeros(()))

        # The upper triangle of a quadratic form in homogeneous coordinates, as in `RefinedNode`.
        self.pair_rows, self.pair_columns = torch.triu_indices(size + 1, size + 1)
        self.pair_indices = self.pair_rows * (size + 1) + self.pair_columns
        self.pair_multiplicities = torch.where(self.pair_rows == self.pair_columns, 1.0, 2.0)

    def create_optimizer(self) -> torch.optim.Optimizer:
        parameters_by_multiplier = {
            30.0: [self.log_weights],
            1.0: [self.offsets, self.local_transforms, self.log_axis_scales],
            0.5: [self.log_feature_scales],
            0.3: [self.shared_transform, self.log_sharpness],
            0.15: [self.projection],
        }
        groups = [
            {"params": parameters, "lr": multiplier * _LEARNING_RATE}
            for multiplier, parameters in parameters_by_multiplier.items()
        ]
        return torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)

    def compute_centers(self) -> Tensor:
        """Return the projected bones, of shape (bones, dimensions, 1)."""
        return (self.bones @ self.projection)[..., None] + self.cholesky_factors @ self.offsets

    def compute_metrics(self) -> Tensor:
        """Return the metrics before sharpening, of shape (bones, dimensions, dimensions)."""
        local_transforms = self.log_axis_scales.exp() * self.local_transforms
        return local_transforms @ (self.whitening * self.log_feature_scales.exp()) @ self.shared_transform

    def compute_loss(self, states: Tensor, actions: Tensor, masks: Tensor | None) -> Tensor:
        """Return the cross-entropy of the posterior that `RefinedNode` computes."""
        metrics = self.compute_metrics()
        sharpness = self.log_sharpness.exp()
        affine_maps = torch.cat([metrics, -metrics @ self.compute_centers()], dim=2)
        quadratic_forms = (affine_maps.mT @ affine_maps).flatten(1)
        coefficients = quadratic_forms.index_select(1, self.pair_indices) * self.pair_multiplicities
        points = nn.functional.pad(states @ self.projection, (0, 1), value=1.0)
        products = points.index_select(1, self.pair_rows) * points.index_select(1, self.pair_columns)
        log_kernels = torch.addmm(self.log_weights * sharpness, products, coefficients.T * (-0.5 * sharpness))
        if masks is not None:
            log_kernels = log_kernels.masked_fill(~masks[:, self.actions], -1e30)
        likelihoods = (log_kernels.softmax(dim=1) @ self.membership).gather(1, actions[:, None])
        return -(likelihoods + _PROBABILITY_OFFSET).log().mean()

    @torch.no_grad()
    def move_bones_to_states(self, recorded: Decisions, rng: np.random.Generator) -> None:
        """Move each bone to the recorded state of its action that is nearest in its metric, and freeze it."""
        centers = self.compute_centers()
        metrics = self.compute_metrics()
        for action in np.intersect1d(self.actions.numpy(), recorded.actions).tolist():
            rows = rng.permutation(np.flatnonzero(recorded.actions == action))[:_MAX_ANCHOR_CANDIDATES]
            states = _to_tensor(recorded.states[rows])
            points = (states @ self.projection).T
            for bone in torch.nonzero(self.actions == action)[:, 0]:
                squared_distances = (metrics[bone] @ (points - centers[bone])).square().sum(0)
                self.bones[bone] = states[squared_distances.argmin()]
        self.offsets.zero_().requires_grad_(False)

    @torch.no_grad()
    def to_node(self) -> RefinedNode:
        sharpness = self.log_sharpness.exp()
        return RefinedNode(
            bones=self.bones.double().numpy(),
            membership=self.membership.double().numpy(),
            projection=self.projection.double().numpy(),
            metrics=(self.compute_metrics() * sharpness.sqrt()).double().numpy(),
            log_weights=(self.log_weights * sharpness).double().numpy(),
        )


@limit_torch_threads()
@torch.enable_grad()
def _train_node(
    training: Decisions,
    recorded: Decisions,
    bone_count: int,
    class_count: int,
    step_count: int,
    rng: np.random.Generator,
) -> RefinedNode:
    states = _to_tensor(training.states)
    actions = torch.tensor(training.actions)
    masks = None if training.masks is None else torch.tensor(training.masks)
    mixture = _KernelMixture(training, bone_count, class_count, rng)
    optimizer = mixture.create_optimizer()
    # Linear warm-up, a plateau, and linear decay over the last two thirds.
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARMUP_STEPS, 1, 1.5 * (1 - step / step_count))
    )
    with show_progress(f"Refining {bone_count} bones", step_count, "steps") as bar:
        for step in range(step_count):
            if step == int(_ANCHOR_FRACTION * step_count):
                mixture.move_bones_to_states(recorded, rng)
            rows = torch.from_numpy(rng.integers(len(actions), size=_BATCH_SIZE))
            optimizer.zero_grad()
            mixture.compute_loss(
                states[rows], actions[rows], None if masks is None else masks[rows]
            ).backward()
            optimizer.step()
            scheduler.step()
            bar.update()
    node = mixture.to_node()
    # With masks, a distant bone may still decide when the closer ones are illegal.
    return _prune_bones(node, training) if masks is None else node


def _prune_bones(node: RefinedNode, training: Decisions) -> RefinedNode:
    """Drop the bones whose kernel is negligible in every state, but keep one for each action."""
    max_log_kernels = np.full(len(node.bones), -np.inf)
    states = training.subsample(100_000).states
    for _, rows, _ in node.iter_terminal_nodes(states, None):
        log_kernels = node.compute_closeness(states[rows])
        relative_log_kernels = log_kernels - log_kernels.max(axis=1, keepdims=True)
        max_log_kernels = np.maximum(max_log_kernels, relative_log_kernels.max(axis=0))
    is_kept = max_log_kernels > _MIN_RELATIVE_LOG_KERNEL
    for action in np.unique(node.actions):
        is_kept[np.where(node.actions == action, max_log_kernels, -np.inf).argmax()] = True
    return RefinedNode(
        node.bones[is_kept],
        node.membership[is_kept],
        node.projection,
        node.metrics[is_kept],
        node.log_weights[is_kept],
    )


def _measure_error_rate(node: RefinedNode, decisions: Decisions) -> float:
    return float(np.mean(node.infer(decisions.states, decisions.masks).argmax(axis=1) != decisions.actions))


def _allocate_bones(actions: np.ndarray, bone_count: int) -> np.ndarray:
    """Return the bones per class: one each, and the rest in proportion to the root of its frequency."""
    weights = np.sqrt(np.bincount(actions))
    extra_count = max(0, bone_count - np.count_nonzero(weights))
    cumulative_counts = np.round(extra_count * np.cumsum(weights) / weights.sum())
    return 1 + np.diff(cumulative_counts, prepend=0).astype(int)


def _initialize_projection(training: Decisions) -> np.ndarray:
    """Return (features, dimensions): the directions in which actions differ most in mean or variance."""
    feature_count = training.states.shape[1]
    dimension_count = int(np.clip(len(training.actions) ** 0.5 / 10, *_PROJECTION_SIZE_RANGE))
    if feature_count <= dimension_count:
        return np.eye(feature_count)
    states, actions, _ = training.subsample(50_000)
    second_moments = states.T @ states / len(states)
    scatter = np.zeros((feature_count, feature_count))
    for action in np.unique(actions):
        action_states = states[actions == action]
        mean = action_states.mean(axis=0)
        moment_difference = action_states.T @ action_states / len(action_states) - second_moments
        scatter += len(action_states) * (np.outer(mean, mean) + 0.25 * moment_difference @ moment_difference)
    _, eigenvectors = np.linalg.eigh(scatter + 1e-3 * len(states) * second_moments)
    directions = eigenvectors[:, -dimension_count:]
    return directions / np.maximum((states @ directions).std(axis=0), 1)


def _to_tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)
