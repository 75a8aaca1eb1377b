"""What AHSD knows about one sequence: its tokens, its budget and its guesses for a round."""
