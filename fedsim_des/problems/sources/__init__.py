"""Sources of data. Importing this package registers the built-in kinds."""

from fedsim_des.problems.sources import arrays, digits, generated, huggingface, idx, leaf, named, own, tables
from fedsim_des.problems.sources.base import DataSource

__all__ = ["DataSource", "arrays", "digits", "generated", "huggingface", "idx", "leaf", "named", "own", "tables"]
