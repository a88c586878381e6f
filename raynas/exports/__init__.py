"""Networks as files that outlive their run."""
