"""What is measured. Each function takes a `Trial`, and returns its figures by name."""
