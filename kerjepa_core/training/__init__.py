"""The training step: settings, model, views, loss and optimizers. It reads no dataset or run."""
