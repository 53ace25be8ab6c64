"""Sources of data. Importing this package registers the built-in kinds."""

from fedsim_des.problems.sources import digits, generated
from fedsim_des.problems.sources.base import DataSource

__all__ = ["DataSource", "digits", "generated"]
