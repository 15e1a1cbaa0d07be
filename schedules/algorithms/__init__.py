"""Methods that both targets use. Each is written once, on a monoid's operations or on keys."""
