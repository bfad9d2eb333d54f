"""Run folders: training into one, and planning, loading and exporting it."""
