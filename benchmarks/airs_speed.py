"""AIRS's default fit against its authors' settings for selfish mining, on the same episodes and one thread.

    python benchmarks/airs_speed.py

The authors use 10,000 episodes, 100 epochs, a two-layer LSTM, batches of 50, Adam at 1e-3 and no regularizer.
Every mining episode has 15 steps, so padding has no effect.
"""

import time

import numpy as np

import whyrl

TRAINING_SEEDS = range(500, 10_500)
TEST_SEEDS = range(500)
SETTINGS = {
    "authors' settings": {
        "layers": 2,
        "heads": (8, 4),
        "batch_size": 50,
        "learning_rate": 1e-3,
        "stability": 0,
        "epochs": 100,
        "anneal": False,
    },
    "default": {},
    "stability=0, epochs=30": {"stability": 0, "epochs": 30},
}


def main():
    training_episodes = whyrl.record("selfish-mining", seeds=TRAINING_SEEDS)
    test_episodes = whyrl.record("selfish-mining", seeds=TEST_SEEDS)
    for name, settings in SETTINGS.items():
        start_time = time.process_time()
        airs = whyrl.AIRS(**settings).fit(training_episodes)
        fit_seconds = time.process_time() - start_time
        airs.explain(test_episodes)
        explain_seconds = time.process_time() - start_time - fit_seconds
        rmse = np.sqrt(np.mean((airs.predict(test_episodes) - test_episodes.returns) ** 2))
        print(f"{name}: fit {fit_seconds:.1f} s, RMSE {rmse:.3f}, explain {explain_seconds:.2f} s")


if __name__ == "__main__":
    main()
