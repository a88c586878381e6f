"""The stages that methods are made of. Each can run, and can estimate how long that takes."""
