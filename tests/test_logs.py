"""Explanations where there is a log and no agent."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toys

import whyrl
from whyrl.core.branch import Branch
from whyrl.core.episode import Window
from whyrl.core.failure import create_failure_rule
from whyrl.core.intervention import FixedActions
from whyrl.io.memmap import MemmapEpisode
from whyrl.runners.world_model import WorldModel
from whyrl.runners.world_model_runner import WorldModelRunner


class VisibleOutcomeEnv(gym.ObservationWrapper):
    """PlantedStepEnv with a feature that shows whether the game is won."""

    def __init__(self):
        super().__init__(toys.PlantedStepEnv(length=20))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)

    def observation(self, observation):
        return np.append(observation, np.float32(self.env.won))


def select_random_action(observation):
    return np.random.randint(3)


def convert_to_log(episodes, has_rewards=True):
    """Return `episodes` as they are read from another program's log."""
    records = []
    for episode in episodes:
        record = {"obs": episode.observations, "actions": episode.actions, "seed": episode.seed, "done": True}
        if has_rewards:
            record["rewards"] = episode.rewards
        records.append(record)
    return whyrl.read_episodes(records)


def compute_hit_rate(study):
    """Return the fraction of episodes whose critical window holds the planted step."""
    return np.mean(
        [
            finding.critical is not None
            and toys.PlantedStepEnv.get_critical_step(finding.episode.seed, 20) in range(*finding.critical)
            for finding in study.findings
        ]
    )


def test_imagined_branches_find_the_planted_step_and_not_the_decoy():
    study = whyrl.explain(
        convert_to_log(whyrl.record(select_random_action, VisibleOutcomeEnv, range(300))), risk=False
    )
    assert (study.method, study.verified) == ("imagined", False)
    assert compute_hit_rate(study) >= 0.9


def test_an_imagined_branch_that_changes_nothing_changes_nothing():
    episodes = whyrl.record(select_random_action, VisibleOutcomeEnv, range(12))
    replays = [Branch(episode, Window(3, 9), FixedActions(episode.actions[3:])) for episode in episodes]
    assert not WorldModelRunner(WorldModel(episodes, 0)).measure_effects(replays).any()


def test_logs_in_which_actions_never_vary_do_not_support_imagining():
    study = whyrl.explain(
        convert_to_log(whyrl.record(toys.select_wait, VisibleOutcomeEnv, range(30))), risk=False
    )
    assert study.method != "imagined"
    assert "nearby states" in study.notes[0]


def test_a_log_with_seeds_is_verified_episode_by_episode():
    log = convert_to_log(whyrl.record(select_random_action, VisibleOutcomeEnv, range(20)))
    log = log.with_items([replace(log[0], seed=999), *log[1:]])
    study = whyrl.explain(log, env=VisibleOutcomeEnv, risk=False, budget=2000)
    assert [finding.verified for finding in study.findings] == [False] + [True] * 19
    assert not study.verified
    assert "1 of 20 episodes do not replay" in study.notes[0]
    assert compute_hit_rate(replace(study, findings=study.findings[1:])) == 1


def test_without_rewards_failure_must_be_defined():
    log = convert_to_log(whyrl.record(select_random_action, VisibleOutcomeEnv, range(200)), has_rewards=False)
    with pytest.raises(whyrl.InputError, match="has no rewards"):
        whyrl.explain(log)
    assert compute_hit_rate(whyrl.explain(log, fail="obs[3] == 0", risk=False)) >= 0.9


#: Prints the JSON of three studies, in an interpreter in which `import torch` fails.
TORCH_FREE_SCRIPT = """
import json, sys
from dataclasses import replace

class TorchBlocker:
    def find_spec(self, name, path, target=None):
        if name == "torch":
            raise ModuleNotFoundError("No module named 'torch'", name=name)

sys.meta_path.insert(0, TorchBlocker())
import toys, whyrl

agent, env = toys.select_occasional_jump, toys.PlantedStepEnv
episodes = whyrl.record(agent, env, range(12), workers=1)
diverging = episodes.with_items([replace(episodes[0], seed=999), *episodes[1:4]])
studies = {
    "log": whyrl.explain(episodes),
    "with_agent": whyrl.explain(diverging, agent, env, budget=400, workers=1),
    "open_loop": whyrl.explain(diverging, env=env, budget=400, workers=1),
}
print(json.dumps({name: study.to_json() for name, study in studies.items()}))
"""


@pytest.fixture(scope="module")
def torch_free_results():
    process = subprocess.run(
        [sys.executable, "-c", TORCH_FREE_SCRIPT], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_without_torch_a_log_names_its_method_and_the_extra_for_risk(torch_free_results):
    result = torch_free_results["log"]
    assert result["method"] == "pca-linear"
    assert all(episode["risk"] is None and episode["critical"] is None for episode in result["episodes"])
    assert any(note.startswith("Risk is left out") and "[torch]" in note for note in result["notes"])


@pytest.mark.parametrize("name", ["with_agent", "open_loop"])
def test_without_torch_one_diverging_episode_loses_no_experiment(torch_free_results, name):
    episodes = torch_free_results[name]["episodes"]
    assert [episode["verified"] for episode in episodes] == [False, True, True, True]
    assert all(episode["critical"] for episode in episodes[1:])
    assert episodes[0]["critical"] is None


def test_without_torch_the_agent_gives_risk_and_attributions(torch_free_results):
    for episode in torch_free_results["with_agent"]["episodes"][1:]:
        assert len(episode["risk"]) == 40
        assert [item["feature"] for item in episode["features"]] == ["noise"]


def test_too_few_episodes_are_named():
    with pytest.raises(whyrl.InputError, match="at least 10 episodes, not 3"):
        whyrl.explain(convert_to_log(whyrl.record(select_random_action, VisibleOutcomeEnv, range(3))))


def test_images_stay_on_disk_and_are_explained(tmp_path):
    def select_action(image):
        return int(image[:10, :10].mean() > 100 and image[20, 20, 0] % 2)

    episodes = whyrl.record(select_action, toys.ImageEnv, range(60), workers=1)
    whyrl.write_episodes(episodes, tmp_path / "frames.parquet")
    stored = whyrl.read_episodes(tmp_path / "frames.parquet")
    assert all(isinstance(episode, MemmapEpisode) for episode in (*episodes, *stored))
    assert np.array_equal(stored[7].observations, episodes[7].observations)
    assert whyrl.AIRS(epochs=15).fit(stored).predict(stored).std() > 3
    won = episodes.with_items([episode for episode in episodes if episode.rewards[-1] > 0][:2])
    study = whyrl.explain(won, select_action, toys.ImageEnv, budget=200, workers=1)
    assert compute_hit_rate(study) == 1
    assert study.findings[0].risk_profile is None
    assert any(note.startswith("Risk is left out") and "1,024" in note for note in study.notes)
    assert study.findings[0].attributions[0].feature == "the patch in row 1, column 1 of 4"


def test_the_feature_that_drives_a_decision_is_named():
    study = whyrl.explain(
        whyrl.record(toys.select_occasional_jump, toys.PlantedStepEnv, range(3)),
        toys.select_occasional_jump,
        toys.PlantedStepEnv,
        budget=600,
    )
    for finding in study.findings:
        assert [
            (attribution.feature, attribution.weight > 0.2)
            for attribution in finding.attributions
            if attribution.weight
        ] == [("noise", True)]


def test_a_seed_of_64_bits_is_stored_and_replays(tmp_path):
    episodes = whyrl.record(lambda observation: 0, "CartPole-v1", 2**64 - 1)
    whyrl.write_episodes(episodes, tmp_path / "log")
    assert whyrl.read_episodes(tmp_path / "log")[0].digest == episodes[0].digest


def test_a_rule_is_refused_if_it_needs_final_observations_that_the_log_lacks():
    log = {"episode": [0, 0, 1, 1], "obs": [0.1, 0.9, 0.1, 0.2], "action": [0, 1, 1, 0], "reward": [1.0] * 4}
    episodes = whyrl.read_episodes(log)
    rule = create_failure_rule("obs[0] > 0.5", episodes)
    assert [rule(episode.ending) for episode in episodes] == [True, False]
    with pytest.raises(whyrl.InputError, match="which the log does not hold"):
        create_failure_rule("obs[0] > 1", episodes)
