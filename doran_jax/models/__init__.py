"""Flax Linen models. Nothing here knows a fine-tuning method."""
