"""The one place where an incident is put into words.

sentences.py writes a record's `summary` and `action` from the facts. layout.py lays a record out for each reader.
redacted.py writes the summary for a public report.
"""
