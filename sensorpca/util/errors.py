class UserError(ValueError):
    """Invalid input or config. The CLI prints the message without a traceback, and exits with 2."""
