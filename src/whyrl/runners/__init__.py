"""Records, replays and branches episodes.

`Simulator` is the facade. A branch passes through these runners, each of which wraps the next:

    CountingRunner -> CachedRunner (with a journal) -> PooledRunner -> SerialRunner

`registry` selects what takes the place of `PooledRunner`, and `rollout` holds the step loop.
"""
