"""The gRPC edge: messages to plain values and back."""
