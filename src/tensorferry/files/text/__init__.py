"""Numbers written as text, in tables and lists, and the tensors that they become."""
