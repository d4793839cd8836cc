version: 1
extends: fp16
ops:
  deny: [Relu]
  follow: [com.microsoft.Gelu]
unlisted: warn
skip_rules: [island]
exclude_nodes: ["fir*"]
min_sqnr: 50
no_fuse: true
