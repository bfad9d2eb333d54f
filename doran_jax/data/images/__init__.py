"""Images: from folders and datasets to pixels."""
