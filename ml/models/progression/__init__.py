"""Progression: the rate of loss, whether it is real, and the forecasts."""
