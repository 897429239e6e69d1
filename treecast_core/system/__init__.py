"""The host: files, settings, sockets, the command line and systemd."""
