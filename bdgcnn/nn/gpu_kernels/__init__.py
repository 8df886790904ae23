"""The trunk's Triton kernels. `bdgcnn.nn.backends.gpu` launches them, and is all that imports them.

A program takes a tile of consecutive points, whichever clouds they are in, under one draw. Each point has a
record: a row of floats with all that is worked out for it. Arguments that end in `_at` are columns of that
row, or places in the weight vector.

The number of points is read from the device, and the arrays may have room for more. So one captured CUDA
graph serves batches of any size.
"""
