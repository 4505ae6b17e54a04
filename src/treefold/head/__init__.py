"""From hidden states to log-probs and entropies, a chunk of logits at a time. All private."""
