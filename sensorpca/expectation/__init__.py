"""Each channel's expected value, shared by the monitor, the estimates and the forecasts."""
