"""The refit, which trains a new last layer on a frozen body."""
