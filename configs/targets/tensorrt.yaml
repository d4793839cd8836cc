# TensorRT, which takes each layer's precision from the file. docs/how-it-works.md explains the keys.
version: 1
title: TensorRT
default_for: [fp8]
builds_engine: true
refuses_zero_points: true
half_ops: schema
int8:
  symmetric: true
  integer_results: false
  saturates: false
  float_only: [ConvTranspose, GRU, RNN]
  quantizes_residuals: true
  sums_in_scale_type: true
  fp16_remainder: true
  needs_adjacent_dequantize: true
blocks:
  sizes: [64, 128]
  symmetric: true
  whole_blocks: true
  int8_by_channel: true
  needs_adjacent_dequantize: true
  fp16_remainder: true
