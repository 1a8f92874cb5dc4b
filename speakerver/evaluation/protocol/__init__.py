"""The evaluation protocol: enrollment sets, trials, prompts and the leakage check."""
