"""The jobs, and the two ways to run them: under Celery, or in a child of the gateway."""
