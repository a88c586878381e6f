"""Training and scoring on one device."""
