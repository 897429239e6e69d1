"""The process behind `treecast serve`: the service, wired to real sockets and a real broker."""
