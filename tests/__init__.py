import os

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
"""Where the operator sweep and the generated programs run."""
