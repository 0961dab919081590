"""Guards against models and losses that would give a wrong number."""
