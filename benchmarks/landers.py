"""The public lander agents that the benchmarks share. They come from DLR-RM/rl-trained-agents."""

from pathlib import Path

import whyrl

CACHE_DIRECTORY = Path(__file__).parent / "cache"
SCORED_EPISODE_COUNT = 50
#: name -> (archive path inside the zoo directory, environment id, environment arguments)
LANDERS = {
    "DQN lander": ("dqn/LunarLander-v2_1/LunarLander-v2.zip", "LunarLander-v3", {}),
    "PPO lander, wind": ("ppo/LunarLander-v2_1/LunarLander-v2.zip", "LunarLander-v3", {"enable_wind": True}),
    "PPO continuous lander": (
        "ppo/LunarLanderContinuous-v2_1/LunarLanderContinuous-v2.zip",
        "LunarLanderContinuous-v3",
        {},
    ),
}


def open_simulator(zoo_directory, name, **options):
    """Return a simulator for `name`, a key of LANDERS. `options` are those of `whyrl.Simulator`."""
    archive, env, env_args = LANDERS[name]
    agent = whyrl.load_agent(Path(zoo_directory) / archive)
    return whyrl.Simulator(agent, env, env_args=env_args, **options)
