"""Rules, and parts of rules, that both targets use."""
