"""What stands beside training and sampling. It calls them, and they never call it."""
