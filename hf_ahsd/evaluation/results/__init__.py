"""What an evaluation found, as a file and as tables. It needs no evaluation library."""
