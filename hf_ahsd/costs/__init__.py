"""What a pass costs on this machine, from timings that are taken once and stored."""
