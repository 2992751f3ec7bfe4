"""The attention layers of DeepSeek V4."""
