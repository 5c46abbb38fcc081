"""From a pure graph to the forms that consumers take."""
