"""The gradients: a pure function from many jobs to their replies, over flat parameter vectors."""
