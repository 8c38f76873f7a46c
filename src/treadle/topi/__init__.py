"""Of TVM's library of operators there is only `utils`. Write an operator with `te.compute`."""
