"""Host time and memory, beside other simulators and beside the project's targets."""
