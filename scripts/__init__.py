"""Commands for contributors. They are not in the wheel."""
