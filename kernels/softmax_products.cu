// The two gradients of a wide softmax, straight from its exponentials, on Hopper.
//
// The logits' gradient is those exponentials, with one factor for each row and part. These products apply the factors
// to their operand in registers, which spares softmax_gradient's trip of a rows × words matrix through memory and back.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#include "backprop.cuh"
#include "weight_gradient.cuh"

// The factors of a warp's A operand in one stage. In dgrad its rows are tokens, and in wgrad its columns.
template <Form F>
struct Factors {
    // [upper or lower row] in dgrad, and [slice][left or right half] in wgrad, for both values of a pair.
    float2 at[F == Form::Dgrad ? 2 : 2 * sm90::BOX_SLICES];

    DEVICE void apply(uint32_t (&a)[4], int slice) const {
        unroll<4>([&](int i) {
            const float2 factors = at[F == Form::Dgrad ? i % 2 : 2 * slice + i / 2];
            a[i] = pack_pair(factors.x * low_half(a[i]), factors.y * high_half(a[i]));
        });
    }
};

template <Form F, class Tile>
struct ScaledSchedule : Schedule<F, Tile> {
    static constexpr bool SCALES_A = true;
    using Schedule<F, Tile>::Schedule;

    // Past the end of the matrix A is zeros, and any finite factor will do.
    DEVICE Factors<F> a_scales(const Job& job, int warp_row) const {
        const Gemm& gemm = this->gemm;
        const int word = min(F == Form::Dgrad ? job.depth : job.row + warp_row, gemm.a.columns - 1);
        const float* part = gemm.part_scales + int64_t(unsigned(word) / gemm.part_columns) * gemm.a.rows;
        Factors<F> factors;
        if constexpr (F == Form::Dgrad) {
            unroll<2>([&](int half) {
                const float factor = part[min(job.row + warp_row + lane_index() / 4 + 8 * half, gemm.a.rows - 1)];
                factors.at[half] = {factor, factor};
            });
        } else {
            const float2* pairs = f32_pair(part, 0, 0, min(job.depth, gemm.a.rows - Tile::DEPTH));
            unroll<2 * sm90::BOX_SLICES>([&](int i) { factors.at[i] = pairs[4 * i]; });
        }
        return factors;
    }
};

template <class Epilogue>
struct FromExponentials : Epilogue {};

template <class Epilogue, class Tile>
struct ScheduleOf<FromExponentials<Epilogue>, Tile> {
    using Type = ScaledSchedule<Epilogue::FORM, Tile>;
};

SM90_KERNEL(softmax_dgrad, FromExponentials<Backprop>, 128x256)
SM90_KERNEL(softmax_wgrad, FromExponentials<WeightGradient>, 128x256)

#endif
