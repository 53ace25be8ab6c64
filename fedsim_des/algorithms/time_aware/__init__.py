"""The recommended method. docs/time-aware.md gives its sources and its evidence."""
