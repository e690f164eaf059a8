"""DTensor and collectives."""
