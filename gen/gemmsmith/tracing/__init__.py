"""From a user's Model to the problem that it poses."""
