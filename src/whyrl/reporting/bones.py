"""Renders the bones of a BET: as JSON, a table, a gallery, a tree, and on a map of risk."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from whyrl.core.episode import Episode
from whyrl.core.spaces import SpaceSpec
from whyrl.reporting.charts import pack_series
from whyrl.reporting.document import Exhibit, Table, to_json_value
from whyrl.reporting.player import encode_frame
from whyrl.reporting.sentences import format_number
from whyrl.results.distillation import Distillation
from whyrl.surrogates.backbone import Node
from whyrl.surrogates.bones import Bone, index_bones
from whyrl.surrogates.episode_risk import locate_bones
from whyrl.surrogates.teacher import collect_decisions

_MAX_TREE_DEPTH = 3
_MAX_MAP_STEPS = 4000
_MAX_MAP_FEATURES = 16


def format_bet_action(action: Any, spec: SpaceSpec) -> str:
    """Return the label of a BET's `action`. BET counts choices from 0, wherever the space `spec` starts."""
    return spec.format_action(action + spec.low[0] if spec.is_choice else action)


def serialize_bones(result: Distillation) -> list[dict[str, Any]]:
    """Return the JSON fields of every bone of `result`, in the BET's order."""
    rows = []
    for bone, episode, step in locate_bones(result.bet, result.training):
        fields = to_json_value(bone)
        del fields["row"]
        summary = None
        if bone.traits:
            action = format_bet_action(bone.action, result.training.action)
            summary = f"{action} where {_format_traits(bone, result.training.observation)}"
        rows.append(fields | {"episode": episode.id, "step": step, "summary": summary})
    return rows


def build_bone_table(result: Distillation, located_bones: Sequence[tuple[Bone, Episode, int]]) -> Table:
    """Return a table with a row for each of `located_bones`, which are from `result.rank_bones()`."""
    rows = [
        [
            f"{bone.share:.1%}",
            format_bet_action(bone.action, result.training.action),
            _format_traits(bone, result.training.observation),
            f"{episode.name}, step {step}",
        ]
        for bone, episode, step in located_bones
    ]
    return Table(("decisions", "action", "where", "real step"), rows)


def build_gallery(result: Distillation, bone_table: Table) -> Exhibit:
    """Return a card for each of `result.portraits`, captioned with its row of `bone_table`."""
    cards = []
    for (fraction, action, traits, location), frames in zip(bone_table.rows, result.portraits, strict=False):
        frame = next(iter(frames.values()), None)
        cards.append(
            {
                "title": f"{action}, {fraction}",
                "where": traits,
                "place": location,
                "frame": encode_frame(frame) if frame else None,
            }
        )
    return {"kind": "gallery", "cards": cards}


def build_tree(result: Distillation, shown_bones: Sequence[Bone]) -> Exhibit:
    """Return the backbone of `result` as a tree whose branches are actions and whose leaves are bones.

    A node's id is its path of actions, such as "/2/0/". A bone that is not in `shown_bones`, or is deeper
    than _MAX_TREE_DEPTH, gets no leaf: its fraction of decisions is added to its deepest branch.
    """
    first_bone_indices = index_bones(result.bet.root_)
    shown_bone_ids = {id(bone) for bone in shown_bones}
    nodes: dict[str, dict[str, Any]] = {
        "/": {"parent": "", "label": "every decision", "action": -1, "share": 0.0}
    }

    def add_subtree(node: Node, path: str) -> None:
        for bone_index, action in enumerate(node.actions.tolist(), first_bone_indices[node]):
            bone = result.bet.bones_[bone_index]
            branch_path = _extend_path(path, action)
            label = format_bet_action(bone.action, result.training.action)
            nodes.setdefault(branch_path, {"parent": path, "label": label, "action": action, "share": 0.0})
            if id(bone) in shown_bone_ids and branch_path != path:
                nodes[f"{branch_path}#{bone_index}"] = {
                    "parent": branch_path,
                    "label": f"bone {bone_index}",
                    "action": action,
                    "share": bone.share,
                    "detail": _format_traits(bone, result.training.observation),
                }
            else:
                nodes[branch_path]["share"] += bone.share
        for action, child in node.children.items():
            add_subtree(child, _extend_path(path, action))

    add_subtree(result.bet.root_, "/")
    return {"kind": "tree", "nodes": [{"id": path, "detail": "", **fields} for path, fields in nodes.items()]}


def build_risk_map(result: Distillation, bones: Sequence[Bone]) -> Exhibit:
    """Return a scatter plot of the test steps of `result`, colored by risk, with `bones` marked."""
    decisions = collect_decisions(result.test).subsample(_MAX_MAP_STEPS)
    features = result.rank_features(bones)[:_MAX_MAP_FEATURES]
    return {
        "kind": "map",
        "names": [result.training.observation.get_entry_name(feature) for feature in features],
        "steps": [pack_series(decisions.states[:, feature]) for feature in features],
        "risk": pack_series(result.bet.risk(decisions.states, decisions.masks)),
        "bones": [pack_series(np.array([bone.state[feature] for bone in bones])) for feature in features],
        "actions": [format_bet_action(bone.action, result.training.action) for bone in bones],
    }


def _extend_path(path: str, action: int) -> str:
    """Return the path of the branch for `action`, or `path` itself at the maximum depth."""
    return f"{path}{action}/" if path.count("/") <= _MAX_TREE_DEPTH else path


def _format_traits(bone: Bone, observation_spec: SpaceSpec) -> str:
    parts = []
    for feature, low, high in bone.traits:
        value_range = format_number(low)
        if format_number(high) != value_range:
            value_range += f" to {format_number(high)}"
        parts.append(f"{observation_spec.get_entry_name(feature)} {value_range}")
    return ", ".join(parts)
