"""The shipped configs: `--config NAME` reads NAME.yaml from here."""
