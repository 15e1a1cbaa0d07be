"""The CUDA rules. Each offers candidates for a stage, or declines."""
