"""What the analysis and the rules are written in: expressions, stages, monoids, and a builder of statements."""
