"""What a job will do and cost, settled before it starts."""
