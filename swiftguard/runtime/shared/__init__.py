"""What the supervisor shares with the runtime: values and pure rules, with no torch and no hook."""
