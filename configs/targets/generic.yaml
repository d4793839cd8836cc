# Whatever ONNX allows, in standard ops. docs/how-it-works.md explains the keys.
version: 1
title: any runtime
half_ops: schema
int8:
  symmetric: false
  integer_results: true
  saturates: true
  dynamic: true
  float_only: [GRU, RNN]
