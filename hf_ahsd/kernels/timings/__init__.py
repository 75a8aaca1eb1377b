"""What a product costs on this machine, from timings that are taken once and stored."""
