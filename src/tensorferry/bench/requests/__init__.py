"""The requests to send: the user's files, the model's examples, or values that are made up."""
