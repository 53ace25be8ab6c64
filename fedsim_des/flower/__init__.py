"""Running a Flower app on the simulated fleet. Nothing else imports this package, and only it imports Flower."""

import os

# Flower reads these once, as it is imported, and by default reports to its makers' servers.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
