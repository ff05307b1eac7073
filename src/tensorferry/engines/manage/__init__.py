"""Changes or inspects a running server: deploy, rollback, scale, remove, status and reload."""
