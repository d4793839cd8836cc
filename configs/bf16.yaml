# The default for `lpconvert bf16`. bf16 has fp32's range but three bits fewer than fp16, so the
# ops that fp16 denies for their range are denied here for their precision.
version: 1
extends: fp16
