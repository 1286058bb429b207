// The gradient of a convolution's weights and bias.
#include "weight_gradient.cuh"

GRADIENT_KERNELS(conv_wgrad, WeightGradient)
