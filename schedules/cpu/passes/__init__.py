"""What the tile loop runs. A pass takes rows and gives rows, and a rule beside it says when to use it."""
