"""What the Lightning and Transformers integrations share."""
