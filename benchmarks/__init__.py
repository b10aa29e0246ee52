"""Speed and memory, measured side by side. See docs/performance.md."""
