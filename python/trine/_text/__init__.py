"""Tokenizers and chat templates, read from files that are not trusted."""
