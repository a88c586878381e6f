"""What a user asks for: the settings, from the command line, YAML or Python."""
