"""Python's calls to the operating system. A port to another one rewrites this folder."""
