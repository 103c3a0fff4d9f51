"""The training loop shared by all models, its optimizers and its checkpoints."""
