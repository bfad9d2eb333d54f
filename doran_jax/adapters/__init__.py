"""The fine-tuning methods, as pure functions on parameter trees. Nothing here knows a model."""
