"""Everything that reads a result folder: summaries, figures, the report and exports."""
