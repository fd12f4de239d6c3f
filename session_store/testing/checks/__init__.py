"""The conformance checks, one module for each group (`hosting` also holds the `startup` group)."""
