"""End processes, for a stop, an orphan or a limit."""
