"""The command line, and jobs that a scheduler runs. Nothing heavy is imported before a command needs it."""
