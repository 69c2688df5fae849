"""Running durable functions: replaying their calls, running their steps and parking them."""
