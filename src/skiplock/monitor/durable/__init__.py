"""What an operator sees of durable functions and emitted values, and the signals that they send."""
