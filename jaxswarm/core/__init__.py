"""The policy protocol and what it is made of. Imports nothing else of jaxswarm."""
