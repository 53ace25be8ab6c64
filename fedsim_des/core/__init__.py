"""What every other part shares: options, units, errors, random streams and the records passed between parts."""
