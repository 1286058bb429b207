//! The descriptions of matrices that Hopper's TMA works from.

use std::ffi::c_void;

use cudarc::driver::sys;

use super::library::check;
use crate::backend::cuda::abi::Matrix;
use crate::error::Result;

/// How TMA moves a matrix.
#[derive(Clone, Copy, Debug)]
pub enum Boxes {
    /// Boxes of 64 × 64 with the 128-byte swizzle: `sm90::load_box`.
    Load,
    /// The same, half as wide with the 64-byte swizzle.
    NarrowLoad,
    /// Half as tall, for the rows of a few tokens.
    ShortLoad,
    /// Fragments of 16 rows × 32 with the 64-byte swizzle: `sm90::TmaStore`.
    Store,
}

/// A `CUtensorMap`, aligned as CUDA 13 has it.
#[repr(C, align(128))]
pub struct TensorMap(sys::CUtensorMap);

/// A tensor map of `matrix`; all zeros for a null one, which no kernel touches.
pub fn tensor_map(matrix: &Matrix, boxes: Boxes) -> Result<TensorMap> {
    let (box_size, swizzle) = match boxes {
        Boxes::Load => ([64, 64], sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B),
        Boxes::NarrowLoad => ([32, 64], sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B),
        Boxes::ShortLoad => ([64, 32], sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B),
        Boxes::Store => ([32, 16], sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B),
    };
    let mut map = TensorMap(sys::CUtensorMap { opaque: [0; 16] });
    if matrix.data != 0 {
        // SAFETY: the arrays have the lengths that rank 2 asks for, and the device address is only recorded.
        unsafe {
            driver!(cuTensorMapEncodeTiled(
                &mut map.0,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                2,
                matrix.data as *mut c_void,
                [matrix.columns as u64, matrix.rows as u64].as_ptr(),
                [(matrix.pitch as usize * Matrix::ELEMENT_BYTES) as u64].as_ptr(),
                box_size.as_ptr(),
                [1, 1].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))?;
        }
    }
    Ok(map)
}
