"""The Unix sockets to which commands and shims connect."""
