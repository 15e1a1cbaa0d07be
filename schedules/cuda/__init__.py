"""Rules and source generation for CUDA."""
