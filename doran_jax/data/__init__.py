"""From files to fixed-shape batches, in NumPy on the host."""
