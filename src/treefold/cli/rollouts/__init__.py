"""From users' files to tokens: files -> rows -> rollouts -> a forest of sequences."""
