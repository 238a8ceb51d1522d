"""The vector width and tile sizes of the CPU kernels. Importing this module does not load Numba.

Numba's cache is invalidated only by a change to a kernel's own file, so touch the kernel files after editing this one.
"""

FLOAT_BYTES = 4
VECTOR_WIDTH = 16  # fp32 channels per SIMD vector
GEMM_ROWS = 6  # accumulator vectors of the micro-kernel, which occupy 12 of AVX2's 16 registers
PADDED_PATCH_SIZE = 2 * VECTOR_WIDTH  # a 3x3 patch of up to three channels, rounded up to full vectors
WINOGRAD_TILES_PER_BLOCK = 8 * GEMM_ROWS
