# TensorRT, which takes each layer's precision from the file. docs/how-it-works.md explains the keys.
version: 1
title: TensorRT
half_ops: schema
int8:
  symmetric: true
  integer_results: false
  saturates: false
  float_only: [GRU, RNN]
  fp16_remainder: true
  needs_adjacent_dequantize: true
blocks:
  sizes: [64, 128]
  symmetric: true
  whole_blocks: true
  int8_by_channel: true
  needs_adjacent_dequantize: true
  fp16_remainder: true
