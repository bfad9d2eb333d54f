"""Products, attention and cross-entropy: the only place that knows a back end."""
