"""From a validated scenario to the runs that it asks for."""
