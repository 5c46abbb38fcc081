"""Random programs of views and writes, run against eager."""
