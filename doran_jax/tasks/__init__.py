"""A task joins a model to its data: it gives batches, a loss and an evaluation."""
