"""Rules and source generation for CPUs."""
