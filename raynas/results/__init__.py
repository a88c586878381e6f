"""What a run notes as it goes, and what a user gets from it."""
