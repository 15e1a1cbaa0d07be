"""What is to be computed: requests, and the kernel specs that follow from them. Nothing here names a target."""
