"""Install, upgrade and remove the systemd service, from a checkout or as part of the Debian package."""
