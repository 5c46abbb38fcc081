"""The one intermediate form: a list of operator calls on values."""
