"""The pages of `traindbg ui`, and the routes behind them."""
