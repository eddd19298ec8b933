"""From the models' numbers to what is said of an eye: estimates, flags and their words."""
