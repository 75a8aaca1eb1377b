"""The `hf-ahsd` command. A subcommand imports its libraries only when it runs."""
