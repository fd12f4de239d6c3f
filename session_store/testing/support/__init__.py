"""What every part of the kit uses: the service under test, sample events and comparisons."""
