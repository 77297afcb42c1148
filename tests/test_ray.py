import json

import cluster
import pytest
import toys

import whyrl

SCRIPT = """
import json, sys, ray, toys, whyrl

agent = toys.select_occasional_jump
env = toys.SlowEnv
options = {"env_args": {"fault": sys.argv[1], "marker": sys.argv[2]}, "ray": sys.argv[3]}
episodes = whyrl.record(agent, env, range(10), **options)
study = whyrl.explain(episodes, agent, env, budget=300, risk=False, **options)
print(json.dumps([len(ray.nodes()), study.to_json()["episodes"]]))
"""


@pytest.mark.skipif(not cluster.is_available(), reason="needs a network namespace with only loopback")
def test_ray_gives_what_local_workers_give_though_a_worker_is_killed(tmp_path):
    pytest.importorskip("ray")
    stdout = cluster.run("-c", SCRIPT, tmp_path / "killed", tmp_path / "resets", cluster.ADDRESS)
    nodes, ray_episodes = json.loads(stdout.splitlines()[-1])
    assert nodes == 2
    assert (tmp_path / "killed").exists()
    assert (
        len(set((tmp_path / "resets.log").read_text().split())) >= 3
    )  # both nodes' workers, and a replacement
    for workers in (1, 2):
        episodes = whyrl.record(toys.select_occasional_jump, toys.PlantedStepEnv, range(10), workers=workers)
        study = whyrl.explain(
            episodes,
            toys.select_occasional_jump,
            toys.PlantedStepEnv,
            budget=300,
            risk=False,
            workers=workers,
        )
        assert study.to_json()["episodes"] == ray_episodes
