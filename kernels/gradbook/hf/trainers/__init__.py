"""transformers' `Trainer` and TRL's trainers."""
