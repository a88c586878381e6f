"""Ray: starting it, the actors, and the work that they share."""
