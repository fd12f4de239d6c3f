"""What the store reports about itself: spans, metrics, gauges and the progress of long commands."""
