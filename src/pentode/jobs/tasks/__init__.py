"""What a job asks of the model, a module for each command."""
