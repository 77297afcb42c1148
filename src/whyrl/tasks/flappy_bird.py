"""flappy-bird-gymnasium with its twelve numeric features in place of lidar, and with feature names."""

from typing import Any

from whyrl.core.errors import needs_extra

with needs_extra("games", "flappy-bird", "flappy-bird-gymnasium==0.4.0"):
    from flappy_bird_gymnasium import FlappyBirdEnv


class FlappyBird(FlappyBirdEnv):
    feature_names = (
        *(f"pipe_{index}_{part}" for index in range(3) for part in ("x", "gap_top", "gap_bottom")),
        *("y", "vy", "tilt"),
    )
    action_names = ("glide", "flap")
    failure = "terminated"

    def __init__(self, **settings: Any) -> None:
        super().__init__(use_lidar=False, **settings)
