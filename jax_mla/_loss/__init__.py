"""The loss that teaches the indexer to imitate the attention."""
