"""Several hosts at once, over ssh, behind `fleet`."""
