//! The one matrix product, which every layer, the softmax and Muon go through.
//!
//! ```text
//!                                     the right operand, packed once:
//!                                      panel    panel    panel     a panel has 16 columns, and
//!                                    ┌────────┬────────┬────────┐  one packet for each step
//!                            stretch │        │        │        │
//!                                    ├────────┼────────┼────────┤  a step is one 32-bit word
//!                            stretch │        │        │        │  of each operand
//!   the left operand, read in place: └────────┴────────┴────────┘
//!               stretch    stretch
//!             ┌──────────┬──────────┐┌─────────────────┬────────┐
//!         row │          │          ││ tile            │ tile   │  a tile is the sums in registers
//!         row │          │          ││                 │        │
//!             │          │          │├─────────────────┼────────┤  a block is the sums that one
//!         row │          │          ││ tile            │ tile   │  thread has in its cache
//!             └──────────┴──────────┘└─────────────────┴────────┘
//! ```
//!
//! A *window* is the rows that a convolution's taps read for one row of the result. [`grid`] cuts the result into
//! blocks, and [`gemm`] hands them to threads. A block advances by one stretch at a time, tile by tile, in [`tile`] or
//! `tile_amx`. Its finished rows then go to the caller's *epilogue* while they are still in cache.

pub mod arithmetic;
mod block;
mod columns;
pub mod encode;
pub mod gemm;
pub mod grid;
mod operand;
pub mod packed;
pub mod scratch;
pub mod step;
#[cfg(test)]
mod tests;
mod tile;
#[cfg(target_arch = "x86_64")]
mod tile_amx;
pub mod toom_cook;
pub mod transpose;
pub mod weight_gradient;
pub mod windows;
