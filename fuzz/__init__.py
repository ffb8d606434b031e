"""Coverage-guided fuzzing of every parser in streamvit."""
