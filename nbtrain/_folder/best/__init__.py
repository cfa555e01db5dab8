"""The best model: kept in memory until it is due, and then written."""
