"""A model as a job sees it: its tensors' names and kinds, loading, and a site's saved state."""
