"""Small models that imitate a policy: BET and its baselines, with one scikit-learn interface."""
