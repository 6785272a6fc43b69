"""This package turns a row into messages, and messages into tokens through the chat template."""
