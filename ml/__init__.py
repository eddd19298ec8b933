"""From an eye's history to its assessment."""
