"""What swiftguard keeps on disk: journals, logs and recipes. Every file carries its format, and none holds a secret."""
