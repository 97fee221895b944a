"""Making a perceptual tokenizer: `distillation` trains a student, and `finishing` completes it."""
