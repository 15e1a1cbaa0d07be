"""A model as nodes, and the steps that we run in place of some of them. It knows no frontend."""
