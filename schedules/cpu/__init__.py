"""Rules and source generation for x86-64."""
