"""One step, one loop and one kind of run folder, for every task and method."""
