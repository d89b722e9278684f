"""Running jobs: applies the rules to stored state, and moves the tensors that they call for."""
