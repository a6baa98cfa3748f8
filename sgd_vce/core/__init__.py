"""What every other package uses: arrays, precision, input checks and caches."""
