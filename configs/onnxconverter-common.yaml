# For those who migrate: lower every op that onnxconverter-common's block list does not hold.
# Unlike there, the safety rules still apply.
version: 1
extends: fp16
rest: allow
deny_from: onnxconverter-common
