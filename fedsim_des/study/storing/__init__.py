"""Writing the result folder, and the checkpoints that resume it."""
