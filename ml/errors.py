"""The root of Isopter's own exceptions."""


class IsopterError(Exception):
    """A fault that the user can fix. The message says how."""
