"""From a YAML file, or a dict, to validated options."""
