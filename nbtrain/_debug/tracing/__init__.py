"""Watch one pass of a batch through the model and the loss, operation by operation."""
