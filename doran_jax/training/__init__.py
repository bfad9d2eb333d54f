"""The trainer, which knows no task and no run folder."""
