"""The ways in. Each translates its own conventions into a `Request`, and its arrays into those of the runtime."""
