"""Finding what can be cut from an ordinary module."""
