"""Size limits that several analyses share."""

#: The largest flattened observation that surrogates, risk, world models, failure groups and repair accept.
MAX_FEATURE_COUNT = 1024
