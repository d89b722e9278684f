"""The training block, which `train` puts around a site's own loop."""
