"""What each operator computes. Nothing here names a target."""
