"""The parts that several algorithms are assembled from."""
