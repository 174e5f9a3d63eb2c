"""The command line. Each command imports the API only when it runs, so that `--help` is quick."""
