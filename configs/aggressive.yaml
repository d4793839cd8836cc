# Everything that the target can run in 16 bits. Give it samples, so that the result is checked.
# Index arithmetic is still protected: a wrong shape or index stops a model from running at all.
version: 1
extends: fp16
rest: allow
skip_rules: [normalisation, fine_arithmetic, observed_range, island]
