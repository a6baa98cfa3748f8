"""The package's version. A checkout that is not installed has no metadata to read it from."""

VERSION = "0.3.0"
