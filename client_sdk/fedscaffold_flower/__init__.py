"""SCAFFOLD strategies for Flower."""
