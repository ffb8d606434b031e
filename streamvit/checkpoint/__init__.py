"""What the user pointed at: its files, the weights among their tensors, and its config."""
