"""The only door between an algorithm and the simulated world."""
