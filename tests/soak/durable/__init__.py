"""Random durable functions and their audit, for the soak and the test of a fleet under kills."""
