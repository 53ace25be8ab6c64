"""Carrying runs on, in this process, in others, or on a cluster."""
