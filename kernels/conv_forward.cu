// Causal convolution with its bias, gate, residual and dropout. With one tap and no gate it is every linear map too.
#include "activate.cuh"
#include "core/gemm.cuh"

FORWARD_KERNELS(conv_forward_gated, Activate<true>)
FORWARD_KERNELS(conv_forward, Activate<false>)
