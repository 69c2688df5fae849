"""Workflows as values: building the graph, its inputs and its diagram."""
