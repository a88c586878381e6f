"""PDNAS's path discriminator."""
