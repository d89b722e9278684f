"""What an operator sees of a running service: its log, metrics and audit trail."""
